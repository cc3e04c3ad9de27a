"""The settings that decide which records a corpus gives. Each field is a flag, with the flag's default."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    documents: str = "auto"
    # A record that has this field is text, even if it could be read as a chat. "" says that none is text.
    text_field: str = "text"
    encoding: str = "utf-8"
    on_bad: str = "error"
    chat_format: str = "auto"  # any other value also says that a record which could be either is a chat


@dataclass(frozen=True)
class BuildOptions(ReadOptions):
    min_tokens: int = 0
    max_seq_length: int = 2048
    valid_fraction: float = 0.0
    max_records: int | None = None
