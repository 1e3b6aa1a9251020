"""Rewriting a saved file with a checksum that fits, as someone who edits one by hand would."""

import hashlib
import json


def parts(path):
    """The safetensors header, the document and the tensors' bytes."""
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    return header, json.loads(header["__metadata__"]["document"]), content[8 + length :]


def assemble(path, header, document, data):
    """Write a file. The document may be given as text."""
    text = document if isinstance(document, str) else json.dumps(document)
    header = header | {"__metadata__": header["__metadata__"] | {"sha256": "0" * 64, "document": text}}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    content = len(encoded).to_bytes(8, "little") + encoded + data
    checksum = hashlib.sha256(content).hexdigest().encode()
    path.write_bytes(content.replace(b'"sha256":"' + b"0" * 64, b'"sha256":"' + checksum, 1))
    return path


def places(node):
    """Yields every container and key in a JSON tree."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def nodes(document, class_name):
    """The nodes of one class."""
    return [node for node, key in places(document) if key == "class" and node[key] == class_name]
