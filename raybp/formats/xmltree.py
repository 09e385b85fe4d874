"""Parses XML safely into elements that know their line. Tags and attribute names are in lower case."""

from dataclasses import dataclass, field
from xml.parsers.expat import ErrorString, errors

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser, ParseError

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.paths import AnyPath, error_at
from raybp.files.reading import read_bytes, read_text

_EARLY_DECLARATION = '<?XML VERSION="1.0"?>'  # As JavaBayes wrote it, which XML forbids.
_ENCODING_REMEDY = "name its encoding with encoding= in Python or --encoding on the command line."
_INVALID_TOKEN = errors.codes[errors.XML_ERROR_INVALID_TOKEN]


@dataclass(slots=True)
class Element:
    path: AnyPath
    line: int
    tag: str
    attributes: dict[str, str]
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        if self.children:
            inner = self.children[0]
            raise error_at(self.path, inner.line, f"<{self.tag}> should hold only text, not <{inner.tag}>.")
        return "".join(self.pieces).strip()

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def one(self, tag: str, owner: str) -> "Element":
        """Return the only child with this tag. `owner` is what a message calls this element."""
        found = self.all(tag)
        if len(found) != 1:
            line = found[1].line if found else self.line
            raise error_at(self.path, line, f"{owner} needs one <{tag}> element, but has {len(found)}.")
        return found[0]


def _local(name: str) -> str:
    return name.rpartition("}")[2].lower()


class _TreeBuilder:
    """The parser's target."""

    def __init__(self, path: AnyPath) -> None:
        self._open = [Element(path, 1, "", {})]
        self._path = path
        self._count = 0
        self.parser = DefusedXMLParser(target=self)
        self.expat = self.parser.parser
        self.expat.specified_attributes = True  # A DOCTYPE's default would be copied into every element.

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        line = self.expat.CurrentLineNumber
        self._count += 1
        if len(self._open) > limits.MAX_XML_DEPTH:
            raise error_at(
                self._path, line, f"Elements nest past the limit of {limits.MAX_XML_DEPTH} levels."
            )
        if self._count > limits.MAX_XML_ELEMENTS:
            raise error_at(self._path, line, f"The elements pass the limit of {limits.MAX_XML_ELEMENTS:,}.")
        element = Element(self._path, line, _local(tag), {_local(k): v for k, v in attributes.items()})
        self._open[-1].children.append(element)
        self._open.append(element)

    def data(self, text: str) -> None:
        self._open[-1].pieces.append(text)

    def end(self, tag: str) -> None:
        self._open.pop()

    def close(self) -> Element:
        return self._open[0].children[0]


def parse_xml(path: AnyPath, encoding: str | None, root_tag: str) -> Element:
    """Return the root element. Without an `encoding`, the file is decoded as it declares."""
    content: bytearray | str
    if encoding is None:
        content = read_bytes(path).removeprefix(_EARLY_DECLARATION.encode())
    else:
        content = read_text(path, encoding).removeprefix(_EARLY_DECLARATION)
    builder = _TreeBuilder(path)
    try:
        builder.parser.feed(content)
        root: Element = builder.parser.close()
    except ParseError as error:
        cause = f"The XML is malformed: {ErrorString(error.code)}."
        if error.code == _INVALID_TOKEN:
            cause += (
                f" Check for a bare & or <. If the file is not in UTF-8 or as declared, {_ENCODING_REMEDY}"
            )
        raise error_at(path, error.position[0], cause) from None
    except DefusedXmlException:
        cause = "XML entities are refused, as they can expand without bound."
        raise error_at(path, builder.expat.CurrentLineNumber, cause) from None
    except FormatError:
        raise
    except (LookupError, ValueError) as error:
        cause = f"The declared encoding cannot be read ({error}). Save as UTF-8, or {_ENCODING_REMEDY}"
        raise error_at(path, 1, cause) from None
    if root.tag != root_tag:
        hint = {"smile": " It looks like XDSL.", "bif": " It looks like XMLBIF."}.get(root.tag, "")
        raise error_at(path, root.line, f"The root element is <{root.tag}>, not <{root_tag}>.{hint}")
    return root
