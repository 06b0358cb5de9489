"""What decides a file job's results, so that a journal is resumed only by the same job."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipelines.declarations import Options

if TYPE_CHECKING:
    from pipelines.runtime.hosted import HostedModel


@dataclass(frozen=True)
class Identity:
    command: str
    hosted: "HostedModel"
    options: Options | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    """The command's own, which are no declared options."""

    def digest(self, reading: Mapping[str, Any], content: bytes) -> str:
        """Only what is set counts, so that a later release's new option leaves it as it is."""
        model = self.hosted.model
        contents, loading = model.bundle.contents, model.options.chosen()
        facts = {
            "command": self.command,
            "weights": [contents.fingerprint, model.bundle.weights.manifest.encoding],
            "adapter": model.adapter and model.adapter.key.hex(),
            "max_length": model.max_length,
            **{name: loading.get(name) for name in ("kv_cache_dtype", "max_source_length", "ignore_setting")},
            "options": self.options and self.options.chosen(),
            **self.flags,
            **reading,
        }
        if self.command == "generate":
            facts |= {"row_template": reading["template"], "template": model.template_with(model.adapter)}
            facts["variables"] = loading.get("chat_template_kwargs")
        elif self.command != "score" and (recipe := contents.embedding):
            facts["pooling"] = [recipe.pooling, [step.kind for step in recipe.steps], recipe.prompts]
        given = {name: value for name, value in sorted(facts.items()) if value not in (None, (), {})}
        return hashlib.sha256(json.dumps(given).encode() + content).hexdigest()
