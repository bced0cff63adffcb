"""The inputs of a published model that classifies or scores texts. It knows no table, so `data.text` names columns."""

from dataclasses import replace
from typing import Self

import yaml

from fastnn.data.base import DataInfo
from fastnn.data.labels import Targets
from fastnn.data.tables.cells import Dialect
from fastnn.data.tables.preprocessor import TablePreprocessor
from fastnn.data.tables.texts import TEXT, TextInput, pair_separator
from fastnn.data.text.tokenizers import Tokenizer
from fastnn.errors import UserError

_SHORTEST = 8  # tokens in a padded row


class PublishedTexts(TablePreprocessor):
    @classmethod
    def of(cls, tokenizer: Tokenizer, info: DataInfo, class_names: list[str] | None) -> Self:
        pad_id = next((each for each in (info.pad_id, tokenizer.pad_id, tokenizer.end_of_text) if each is not None), 0)
        context, separator_id = info.input_shape[0], pair_separator(tokenizer, pad_id, is_pretrained=True)
        text = TextInput(["text"], tokenizer, min(_SHORTEST, context), context, pad_id, separator_id)
        scales = () if class_names else ([0.0] * info.outputs, [1.0] * info.outputs)
        return cls(Dialect(), Targets(info.task, (), class_names, *scales), text=text)

    def with_columns(self, columns: object) -> Self:
        names = [columns] if isinstance(columns, str) else columns
        if not isinstance(names, list | tuple) or len(names) not in (1, 2):
            raise UserError("name the column of texts, or a pair of them as [first, second]", TEXT)
        return replace(self, text=self.text and replace(self.text, columns=list(map(str, names))))

    def reading_with(self, **keys: object) -> TablePreprocessor:
        columns = keys.pop("text", self.input_names)
        if isinstance(columns, str) and columns.startswith("["):  # as a command line gives a list
            try:
                columns = yaml.load(columns, yaml.BaseLoader)
            except yaml.YAMLError:
                columns = None
        return TablePreprocessor.reading_with(self.with_columns(columns), **keys)
