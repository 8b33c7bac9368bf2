"""Converts an option file, and writes the experiment with the account of its keys at the top."""

import hashlib
import re
import textwrap
from pathlib import Path

import yaml

from cycletrain.convert.experiment import Experiment, convert_options
from cycletrain.convert.options import Account, Reference, read_options
from cycletrain.errors import Refusal, printable
from cycletrain.files import replacing, writing
from cycletrain.runs.outputs import require_replaceable

_SEAL = "# Written by `cycletrain convert`, which may replace it until it is edited: "
_WIDTH = 108


def convert(options: Path, output: Path, *, overwrite: bool = False) -> Account:
    """Write the experiment, and beside it the list of training images if the option file names one."""
    if output.suffix != ".yaml":
        raise Refusal(f"{output} must end in .yaml, because Hydra reads no other configs.")
    list_file = output.with_suffix(".images.txt")
    try:
        experiment = convert_options(read_options(options), list_file)
    except Refusal as error:
        raise Refusal(printable(f"{options} cannot be converted. {error}")) from None
    texts = {list_file: "".join(f"{line}\n" for line in experiment.images)} if experiment.images else {}
    texts[output] = _as_yaml(experiment, options.name)
    for path in texts:
        if path.exists() and path.samefile(options):
            raise Refusal(f"{path} is the option file itself. Name another output.")
        require_replaceable([path], overwrite=overwrite or _is_unedited(path))
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        with replacing(path) as file:
            file.write(_sealed(text.encode()))
    return experiment.account


def describe(account: Account) -> list[str]:
    """Return the lines that say what was not carried over as it stood."""
    lines = []
    for heading, sentences in (("Not carried over:", account.lost), ("Different here:", account.remarks)):
        lines += [heading] * bool(sentences)
        for key, sentence in sentences.items():
            lines += _wrapped(f"{key}: {sentence}", "    ")
    if account.unneeded:
        lines += ["Switched off, or not needed here:", *_wrapped(", ".join(account.unneeded), "  ")]
    return lines


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


class _Dumper(yaml.SafeDumper):
    """Writes text so that OmegaConf reads it back as text, and repeats a node in place of an alias."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        escaped = re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + r"\${", text)
        # OmegaConf takes more for a number than PyYAML does, such as 1e3.
        return self.represent_scalar(
            "tag:yaml.org,2002:str", escaped, '"' if re.match(r"[-+.\d]", text) else None
        )

    def represent_row(self, items: list[object]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Reference, lambda dumper, text: dumper.represent_str(str(text)))
_Dumper.add_representer(list, _Dumper.represent_row)


def _as_yaml(experiment: Experiment, source: str) -> str:
    comments = ["@package _global_", f"Converted from {printable(source)}.", *describe(experiment.account)]
    lines = [f"# {line}" for line in comments] + ["defaults:"]
    lines += [f"  - override /{group}: {name or 'null'}" for group, name in experiment.groups.items()]
    body = yaml.dump(experiment.config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDTH)
    return "\n".join([*lines, "", body])


def _sealed(content: bytes) -> bytes:
    return content + f"{_SEAL}{hashlib.sha256(content).hexdigest()[:16]}\n".encode()


def _is_unedited(path: Path) -> bool:
    """Whether it is an earlier result, as it was written. One that was edited is the user's work."""
    content = path.read_bytes() if path.is_file() else b""
    return content == _sealed(content.rpartition(_SEAL.encode())[0])
