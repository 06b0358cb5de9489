"""Finds the grammar that a request's reply must follow. llguidance is imported only once one is needed."""

import functools
from typing import TYPE_CHECKING

from dataprocessing.tokenizer import Tokenizer
from dataprocessing.tools import Toolset
from pipelines.options import GenerationOptions

if TYPE_CHECKING:
    from dataprocessing.replies.sections import Markup
    from pipelines.grammar.matcher import Grammar, GrammarCompiler
    from pipelines.grammar.validation import ReplyCheck


class Constraints:
    """Those of one call's options. Its prompts share their grammars, and a model's calls share the `compilers`."""

    def __init__(
        self,
        options: GenerationOptions,
        toolset: Toolset,
        tokenizer: Tokenizer,
        vocab_size: int,
        compilers: dict[frozenset[int], "GrammarCompiler"],
    ) -> None:
        self._schema = None if toolset.required else options.json_schema
        self._choices, self._toolset = options.choices, toolset
        self._regex = None if options.regex is None else rf"\A(?:{options.regex})\Z"
        self._tokenizer, self._vocab_size, self._compilers = tokenizer, vocab_size, compilers
        self._grammars: dict[object, Grammar] = {}  # By the tokens that may end the text, and by how it may start

    def grammar(
        self, markup: "Markup | None", eos_ids: frozenset[int], visible_ids: frozenset[int], *, starts_text: bool
    ) -> "Grammar | None":
        if self._schema is None and self._regex is None and not self._choices and not (markup and markup.calls):
            return None
        from dataprocessing.replies.sections import Markup
        from pipelines.grammar.matcher import GrammarCompiler, constraining_option
        from pipelines.grammar.replies import ReplyShape

        markup = markup or Markup()
        shape = ReplyShape(
            schema=None if self._schema is None else dict(self._schema),
            choices=self._choices,
            regex=self._regex,
            starts_with_space=starts_text and not markup.thinking and self._starts_with_space(),
            markup=markup,
            parallel=self._toolset.parallel,
        )
        if eos_ids not in self._compilers:
            option = constraining_option(shape)
            self._compilers[eos_ids] = GrammarCompiler(self._tokenizer, self._vocab_size, eos_ids, option)
        key = eos_ids, shape.starts_with_space, markup.thinking, markup.starts_in_reasoning
        if key not in self._grammars:
            self._grammars[key] = self._compilers[eos_ids].compile(shape, visible_ids)
        return self._grammars[key]

    @functools.cached_property
    def check(self) -> "ReplyCheck | None":
        if self._schema is None and self._regex is None and not self._toolset.allowed:
            return None
        from pipelines.grammar.validation import ReplyCheck

        return ReplyCheck(self._schema, self._regex, self._toolset.allowed)

    def _starts_with_space(self) -> bool:
        """Some tokenizers start a text with a space that does not show. The model expects to write it."""
        first = self._tokenizer.encode("a", add_special_tokens=False)[0]
        return self._tokenizer.piece(first) != self._tokenizer.piece(first, True)
