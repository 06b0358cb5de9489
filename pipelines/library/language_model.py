"""A loaded decoder or encoder-decoder."""

from collections import abc, deque
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from pipelines.checks import PathLike, check_number, checked_path
from pipelines.engine.request import Request
from pipelines.errors import PipelinesError, user_errors
from pipelines.library.loaded_model import LoadedModel
from pipelines.library.sequence import Sequence
from pipelines.models.adapters import LoadedAdapter
from pipelines.options import GenerationOptions, LoadOptions
from pipelines.prompts.requests import Prompt
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.replies import Reply, all_finished, progress
from pipelines.runtime.results import Completion, Delta, Score
from pipelines.runtime.scoring import score_texts

if TYPE_CHECKING:
    from pipelines.library.text_encoder import TextEncoder


class Stream:
    """Iterates over pieces of the answer as they are generated. `completion` is set once they have ended."""

    def __init__(self, hosted: HostedGenerator, request: Request) -> None:
        self.completion: Completion | None = None
        self._steps = progress(hosted, [request])
        self._unsent: deque[Delta] = deque()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.kind == "text")

    def deltas(self) -> abc.Iterator[Delta]:
        """The reasoning and the tool calls too."""
        while True:
            while self._unsent:
                yield self._unsent.popleft()
            if (update := next(self._steps, None)) is None:
                return
            assert isinstance(update.reply, Reply)
            if update.ended:
                self.completion = update.reply.completion(0)
            self._unsent += update.news

    def close(self) -> None:
        """Stops generating. Dropping the stream does too."""
        self._steps.close()


class LanguageModel(LoadedModel):
    """Made by `pipelines.load`. Safe to call from several threads, whose requests run in one batch."""

    _hosted: HostedGenerator

    def __init__(self, hosted: HostedGenerator, adapter: LoadedAdapter | None) -> None:
        super().__init__(hosted, adapter)
        self._model = hosted.model
        self._builder = hosted.builder.with_adapter(adapter)
        self._weights = hosted.weights

    @property
    def max_batch_size(self) -> int:
        return self._model.max_batch_size

    def detokenize(self, token_ids: abc.Sequence[int]) -> str:
        return self._model.tokenizer.decode(self._model.checked_ids(token_ids))

    @overload
    def generate(self, prompt: str, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: abc.Sequence[Any], **options: Any) -> Any: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Completes a prompt: text, token ids or a list of chat messages. A list of prompts gives a list.

        The options are those of `pipelines generate`, such as `max_new_tokens=64` or `raw=True`.
        """
        build = self._builder.with_options(GenerationOptions.from_keywords(options))
        whole = str | list | tuple | np.ndarray
        several = isinstance(prompt, list | tuple) and all(isinstance(each, whole) for each in prompt)
        requests = [build(each) for each in (prompt if several else [prompt])]
        replies = all_finished(self._hosted, requests)
        completions = [reply.completion(index) for index, reply in enumerate(replies)]
        return completions if several else completions[0]

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, for one prompt. With beams the text comes at the end, in one piece."""
        build = self._builder.with_options(GenerationOptions.from_keywords(options))
        return Stream(self._hosted, build(prompt))

    def score(self, text: str, *, source: str | None = None, stride: int | None = None, logprobs: int = 0) -> Score:
        """The log-likelihood of a text; for an encoder-decoder, as the target of a `source`.

        A text longer than the context is read in windows that advance by `stride`, half a context by default.
        """
        (result,) = score_texts(self._hosted, self._builder, [(text, source)], stride=stride, logprobs=logprobs)
        if isinstance(result, Exception):
            raise result
        return result

    def text_encoder(self, *, granularity: int = 32) -> "TextEncoder":
        """The encoder of an encoder-decoder, for callers that need a state for every token."""
        from pipelines.library.text_encoder import TextEncoder

        if not self._builder.has_encoder:
            raise PipelinesError(f"{self._model.bundle.name} is a decoder; its hidden states come from sequence()")
        return TextEncoder(self._hosted, self._adapter, self._model.max_source_length, granularity)

    def sequence(self) -> Sequence:
        """An empty sequence, for a loop of your own."""
        self._hosted.need_decoder("a sequence")
        return Sequence(self._hosted, self._adapter)

    def configure(self, *, max_length: int | None = None, max_batch_size: int | None = None) -> None:
        """Changes the context limit or the batch capacity, without compiling. Resets the cache."""
        LoadOptions.check("max_batch_size", max_batch_size)
        length = None if max_length is None else self._model.length_limit("max_length", max_length)
        self._hosted.configure(length, max_batch_size)

    def reset_cache(self) -> None:
        """Forgets the prefixes in memory, and empties open sequences. Requests in progress fail."""
        self.configure()

    def cache_dump(self, path: PathLike, *, max_position: int | None = None) -> int:
        """Saves the prefix cache, each sequence cut to `max_position` tokens. Returns how many tokens it wrote."""
        check_number("max_position", max_position, 0, whole=True)
        return self._hosted.save_snapshot(checked_path("path", path), self._adapter, max_position)

    def cache_load(self, path: PathLike, *, max_position: int | None = None) -> int:
        """Adds a snapshot to the prefix cache. Returns how many tokens that added."""
        check_number("max_position", max_position, 0, whole=True)
        return self._hosted.load_snapshot(checked_path("path", path), self._adapter, max_position)

    def get_input_embeddings(self) -> np.ndarray:
        """A float32 copy, [vocabulary, hidden]."""
        return self._weights.read("embeddings")

    def get_output_embeddings(self) -> np.ndarray:
        return self._weights.read(self._weights.head)

    def set_input_embeddings(self, embeddings: np.ndarray) -> None:
        """As `set_weights`. Where the two are tied, this sets the output embeddings too."""
        self.set_weights({self._weights.source_name("embeddings"): embeddings})

    def set_output_embeddings(self, embeddings: np.ndarray) -> None:
        self.set_weights({self._weights.source_name(self._weights.head): embeddings})

    @user_errors()
    def set_weights(self, weights: abc.Mapping[str, np.ndarray] | PathLike) -> None:
        """Replaces weights without compiling, and resets the cache. Changes nothing if any does not fit.

        Takes a checkpoint of the same shape (a folder or a hub id), or any number of arrays under their names in
        the checkpoint. Values are stored in the encoding that the model was loaded with.
        """
        self._hosted.replace_weights(weights)
