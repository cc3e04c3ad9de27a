"""Tunes a causal language model on chats: `torchrun --nproc_per_node 8 -m trainer.sft --help`.

It is pretrain.py with other defaults. What makes it tuning is the data: only the replies have labels.
"""

from trainer.pretrain import main

if __name__ == "__main__":
    main(sft=True)
