"""Runs llama.cpp's own converter. As a program: its tree, the output type, then folders and their files in turn."""

import subprocess
import sys


def convert(files, kind="f32"):
    """`files` maps checkpoint folders to the GGUF files to write."""
    from tests.support.packages import llama_cpp_tree

    paths = [path for pair in files.items() for path in pair]
    done = subprocess.run(
        [sys.executable, "-P", __file__, llama_cpp_tree(), kind, *paths], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]


def _convert_here(tree, kind, *paths):
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It knows a byte-level tokenizer by a hash, so it has to be told about our tiny one.
    known = TextModel.get_vocab_base_pre
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2" if len(tokenizer) < 1000 else known(self, tokenizer)
    for folder, file in zip(paths[::2], paths[1::2], strict=True):
        sys.argv = ["convert", folder, "--outfile", file, "--outtype", kind]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _convert_here(*sys.argv[1:])
