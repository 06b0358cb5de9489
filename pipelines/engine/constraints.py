"""Finds the grammar that a request's reply must follow. llguidance is imported only once one is needed."""

from typing import TYPE_CHECKING

from dataprocessing.tokenizer import Tokenizer
from dataprocessing.tools import Offer
from pipelines.options import GenerationOptions

if TYPE_CHECKING:
    from dataprocessing.replies.sections import Markup
    from pipelines.engine.grammar import Grammar, GrammarCompiler


class Constraints:
    """Those of one call's options. Its prompts share their grammars, and a model's calls share the `compilers`."""

    def __init__(
        self,
        options: GenerationOptions,
        offer: Offer,
        tokenizer: Tokenizer,
        vocab_size: int,
        compilers: dict[frozenset[int], "GrammarCompiler"],
    ) -> None:
        self._schema = None if offer.required else options.json_schema
        self._choices, self._parallel = options.choices, offer.parallel
        self._tokenizer, self._vocab_size, self._compilers = tokenizer, vocab_size, compilers
        self._grammars: dict[object, Grammar] = {}  # By the tokens that may end the text, and by how it may start

    def grammar(
        self, markup: "Markup | None", eos_ids: frozenset[int], spelled: frozenset[int], *, starts_text: bool
    ) -> "Grammar | None":
        schema, choices = self._schema, self._choices
        if schema is None and not choices and not (markup and markup.calls):
            return None
        from dataprocessing.replies.sections import Markup
        from pipelines.engine.grammar import GrammarCompiler, constraining_option

        markup = markup or Markup()
        if choices and starts_text and not markup.thinking and self._starts_with_space():
            choices = tuple(f" {choice}" for choice in choices)
        if eos_ids not in self._compilers:
            option = constraining_option(schema, choices)
            self._compilers[eos_ids] = GrammarCompiler(self._tokenizer, self._vocab_size, eos_ids, option)
        key = eos_ids, choices, markup.thinking, markup.starts_in_reasoning
        if key not in self._grammars:
            compiler = self._compilers[eos_ids]
            self._grammars[key] = compiler.compile(schema, choices, markup, spelled, parallel=self._parallel)
        return self._grammars[key]

    def _starts_with_space(self) -> bool:
        """Some tokenizers start a text with a space that does not show. The model expects to write it."""
        first = self._tokenizer.encode("a", add_special_tokens=False)[0]
        return self._tokenizer.piece(first) != self._tokenizer.piece(first, True)
