"""The tokenizer's routes, as vLLM has them."""

from typing import ClassVar

import fastapi
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import ForModel, refuse
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import documented, json_response
from pipelines.serve.service import service_of
from pipelines.serve.settings import MAX_DETOKENIZE_TOKENS, MAX_TOKENIZE_BYTES

router = fastapi.APIRouter()


class TokenizeRequest(ForModel):
    prompt: str
    add_special_tokens: bool = True

    unsupported: ClassVar = refuse("messages with_pieces return_token_strs")


class DetokenizeRequest(ForModel):
    tokens: list[int] = Field(max_length=MAX_DETOKENIZE_TOKENS, fail_fast=True)


class Tokens(TypedDict):
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


@router.post("/tokenize", **documented(Tokens))
async def tokenize(body: TokenizeRequest, http: fastapi.Request) -> Response:
    exchange = Exchange(http, body, "generate")
    if (size := len(body.prompt.encode(errors="replace"))) > MAX_TOKENIZE_BYTES:
        raise ApiError(400, f"prompt has {size} bytes, but the limit is {MAX_TOKENIZE_BYTES}", param="prompt")
    encode = exchange.served.model.tokenizer.encode
    return await exchange.answer(lambda: {"tokens": encode(body.prompt, add_special_tokens=body.add_special_tokens)})


@router.post("/detokenize", **documented(Detokenized))
async def detokenize(body: DetokenizeRequest, http: fastapi.Request) -> Response:
    exchange = Exchange(http, body, "generate")
    model = exchange.served.model
    return await exchange.answer(lambda: {"prompt": model.tokenizer.decode(model.checked_ids(body.tokens))})


@router.get("/tokenizer_info", **documented(TokenizerInfo))
async def tokenizer_info(http: fastapi.Request, model: str | None = None) -> Response:
    served = service_of(http).find(model, http, "generate")
    info = {name: served.model.tokenizer.special_tokens.get(name) for name in TokenizerInfo.__annotations__}
    return json_response({**info, "chat_template": served.model.template_with(served.adapter)})
