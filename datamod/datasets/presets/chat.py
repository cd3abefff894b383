"""`dataset=chat`: a table of conversations."""

from dataclasses import replace
from typing import Any

from datamod.aliases import State
from datamod.config.fields import Declaration
from datamod.config.schema.files.chat import ChatKeys, ChatOptions
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.tokens.tokenizer import portable
from datamod.datasets.rows.base import Rows
from datamod.datasets.rows.table import TableRows


class ChatPreset(ComposedReader):
    option: ChatOptions
    settled = ("train_on", "max_length")

    def open_rows(self, saved: State | None) -> Rows:
        return TableRows(self.option, self.context, saved, keeps_json=True)

    def propose(self) -> Declaration:
        return {"chat": ChatKeys(**self._given())}

    def revise(self, trained: Declaration) -> Declaration:
        """Drops the checkpoint's column names, because other files may lay out chats
        differently."""
        if "chat" not in trained:
            return trained
        columns = ("messages", "prompt", "completion", "chosen", "rejected")
        keys = dict.fromkeys(columns) | self._given()
        return trained | {"chat": replace(trained["chat"], **keys)}

    def _given(self) -> dict[str, Any]:
        """The chat's keys that the user has set on the dataset."""
        unset = ChatOptions()
        keys = {key: getattr(self.option, key) for key in unset.proposing}
        keys |= {key: portable(keys[key]) for key in ("tokenizer", "processor", "template")}
        return {key: value for key, value in keys.items() if value != getattr(unset, key)}
