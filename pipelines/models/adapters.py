"""An adapter that is ready to run on one model."""

from architectures.weights.adapters import Adapter
from dataprocessing.files.decoding import read_text
from pipelines.bundle.resolve import Bundle
from pipelines.checkpoints.adapter_files import AdapterFiles


class LoadedAdapter(Adapter):
    def __init__(self, files: AdapterFiles, bundle: Bundle) -> None:
        from pipelines.bundle.lora import MisfitError, read_factors  # It is slow to import.

        if "adapters" in bundle.plan.backend.lacks:
            raise MisfitError(f"the adapter {files.name} needs the continuous cache strategy, on the CPU")
        super().__init__(read_factors(files, bundle), bundle.weights.recipes)
        # A trainer saves the tokenizer beside the adapter, with the template that it trained on.
        saved = files.read("tokenizer_config.json") if (files.folder / "tokenizer_config.json").is_file() else {}
        template, eos = saved.get("chat_template"), saved.get("eos_token")
        if (path := files.folder / "chat_template.jinja").is_file():
            template = read_text(path, str(path))
        self.chat_template = template if isinstance(template, str) else None
        self.eos_token = str((eos.get("content") if isinstance(eos, dict) else eos) or "")
