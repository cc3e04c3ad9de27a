"""Turns chat records into token ids in which only the replies are labelled.

record -> forms.py (one list of messages) -> repair.py -> template.py or layouts.py (ids and labels)
       -> splitting.py (records that fit); encoder.py joins these steps.
"""

from data_tools.chat.counts import describe_counts
from data_tools.chat.encoder import ChatEncoder, ChatInfo, EncodedChat
from data_tools.chat.forms import is_chat
from data_tools.chat.layouts import NAMED_LAYOUTS

__all__ = ["NAMED_LAYOUTS", "ChatEncoder", "ChatInfo", "EncodedChat", "describe_counts", "is_chat"]
