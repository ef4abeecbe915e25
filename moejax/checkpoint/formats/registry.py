"""The table of storage formats."""

from moejax.checkpoint.formats.base import Format, WritableFormat
from moejax.checkpoint.formats.gguf import GGUFFormat
from moejax.checkpoint.formats.orbax import OrbaxFormat
from moejax.checkpoint.formats.safetensors import SafetensorsFormat
from moejax.checkpoint.formats.tensorstore import TensorStoreFormat
from moejax.files.paths import StoragePath

# In order of precedence, for a directory that contains several.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (TensorStoreFormat(), OrbaxFormat(), SafetensorsFormat(), GGUFFormat())
}
WRITABLE_FORMATS: dict[str, WritableFormat] = {
    name: format for name, format in FORMATS.items() if isinstance(format, WritableFormat)
}


def find_format(directory: StoragePath, file: StoragePath | None) -> Format | None:
    """Returns the format that the extension of `file` names, or the first one in `directory`."""
    extension = file.name.rpartition(".")[2] if file else ""
    if extension in FORMATS:
        return FORMATS[extension]
    for format in FORMATS.values():
        if format.detect_format(directory, file):
            return format
    return None
