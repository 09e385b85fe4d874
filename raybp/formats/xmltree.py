"""Parses XML safely into elements that know their line. Tags and attribute names are in lower case."""

from functools import lru_cache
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


class Element:
    __slots__ = ("attributes", "children", "content", "line", "path", "tag")

    def __init__(self, path: AnyPath, line: int, tag: str, attributes: dict[str, str]) -> None:
        self.path, self.line, self.tag, self.attributes = path, line, tag, attributes
        self.children: list[Element] = []
        self.content = ""

    @property
    def text(self) -> str:
        if self.children:
            inner = self.children[0]
            raise error_at(self.path, inner.line, f"<{self.tag}> should hold only text, not <{inner.tag}>.")
        return self.content

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def one(self, tag: str, owner: str) -> "Element":
        """Return the only child with this tag. `owner` is what a message calls this element."""
        found = self.all(tag)
        if len(found) != 1:
            line = found[1].line if found else self.line
            raise error_at(self.path, line, f"{owner} needs one <{tag}> element, but has {len(found)}.")
        return found[0]


@lru_cache(256)
def _local(name: str) -> str:
    return name.rpartition("}")[2].lower()


class _TreeBuilder:
    """Takes events straight from expat, once defusedxml has made that safe. ElementTree's own handlers are slow."""

    def __init__(self, path: AnyPath) -> None:
        self._open, self._pieces = [Element(path, 1, "", {})], list[str]()
        self._path = path
        self._count = 0
        self.parser = DefusedXMLParser(target=self)
        self.expat = expat = self.parser.parser
        expat.specified_attributes = True  # A DOCTYPE's default would be copied into every element.
        expat.ordered_attributes, expat.CharacterDataHandler = False, self._pieces.append
        expat.StartElementHandler, expat.EndElementHandler = self._start, self._end

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        line, above = self.expat.CurrentLineNumber, self._open
        self._count += 1
        if len(above) > limits.MAX_XML_DEPTH:
            raise error_at(
                self._path, line, f"Elements nest past the limit of {limits.MAX_XML_DEPTH} levels."
            )
        if self._count > limits.MAX_XML_ELEMENTS:
            raise error_at(self._path, line, f"The elements pass the limit of {limits.MAX_XML_ELEMENTS:,}.")
        if attributes:
            attributes = {_local(name): value for name, value in attributes.items()}
        element = Element(self._path, line, _local(tag), attributes)
        above[-1].children.append(element)
        above.append(element)
        self._pieces.clear()

    def _end(self, tag: str) -> None:
        self._open.pop().content = "".join(self._pieces).strip()
        self._pieces.clear()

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
