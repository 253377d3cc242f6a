"""Keywords in XMP sidecar files, for digiKam, darktable and similar tools."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from partnet.delivery.outcomes import Outcome, Result, group_outcomes
from partnet.errors import PartnetError, format_list
from partnet.files import atomic_write, remove_stale_temporaries
from partnet.progress import track_progress

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "partnet": "urn:partnet:xmp:1/",
}
RDF = NAMESPACES["rdf"]
CONTAINERS = {"dc:subject": "Bag", "lr:hierarchicalSubject": "Bag", "digiKam:TagsList": "Seq"}
# JSON that lists the keywords that partnet added, by property, so that a later run replaces only those.
HISTORY_PROPERTY = "partnet:AddedKeywords"
ROOT_KEYWORD = "partnet"
REVIEW_KEYWORD = "needs review"
# A hierarchy has no escape for its separator, so a keyword gets the full-width form of that character.
HIERARCHY_ESCAPES = str.maketrans("/|", "\uff0f\uff5c")
NON_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
EMPTY_SIDECAR = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>'.encode()
MAX_SIDECAR_BYTES = 100 * 10**6


def write_sidecars(results: Iterable[Result]) -> int:
    """Add each image's class as a keyword to `IMAGE.jpg.xmp`, or to an existing `IMAGE.xmp`.

    Everything that a sidecar already holds is kept, except the keywords of an earlier run. If the user has removed one
    of those, the sidecar is left unchanged.

    Returns:
        The number of sidecars written.

    Raises:
        PartnetError: after all the others are written, for sidecars that cannot be parsed or written.
    """
    outcomes_by_path = {Path(name): outcomes for name, outcomes in group_outcomes(results).items()}
    stem_counts = Counter(path.with_name(path.stem) for path in outcomes_by_path)
    for directory in {path.parent for path in outcomes_by_path}:
        remove_stale_temporaries(directory)
    written_count, errors = 0, []
    with track_progress("Writing sidecars", len(outcomes_by_path)) as advance:
        for path, outcomes in outcomes_by_path.items():
            advance(1)
            if path.is_file():
                try:
                    sidecar = _find_sidecar(path, is_stem_unique=stem_counts[path.with_name(path.stem)] == 1)
                    written_count += _update_sidecar(sidecar, _get_keywords(outcomes))
                except PartnetError as error:
                    errors.append(str(error))
    if errors:
        raise PartnetError(
            f"{len(errors):,} sidecars were not written, and {written_count:,} were.\n{format_list(errors)}"
        )
    return written_count


def _find_sidecar(image_path: Path, is_stem_unique: bool) -> Path:
    names = [image_path.name, image_path.stem] if is_stem_unique else [image_path.name]
    candidates = [image_path.with_name(name + suffix) for name in names for suffix in (".xmp", ".XMP")]
    return next(filter(os.path.exists, candidates), candidates[0])


def _get_keywords(outcomes: list[Outcome]) -> dict[str, list[str]]:
    """Return the values of each keyword property."""
    names = [name for outcome in outcomes for name in (outcome.name, outcome.coarser_taxon) if name]
    if any(outcome.needs_review for outcome in outcomes):
        names.append(REVIEW_KEYWORD)
    keywords = list(dict.fromkeys(NON_XML_CHARACTERS.sub(" ", name).strip() for name in names))
    leaves = [keyword.translate(HIERARCHY_ESCAPES) for keyword in keywords]
    return {
        "dc:subject": keywords,
        "lr:hierarchicalSubject": [f"{ROOT_KEYWORD}|{leaf}" for leaf in leaves],
        "digiKam:TagsList": [f"{ROOT_KEYWORD}/{leaf}" for leaf in leaves],
    }


def _update_sidecar(path: Path, keywords: dict[str, list[str]]) -> bool:
    """Return whether the file was written."""
    try:
        if path.exists() and path.stat().st_size > MAX_SIDECAR_BYTES:
            raise ValueError("it is over the limit of 100 MB")
        sidecar = _Sidecar((path.read_bytes() if path.exists() else b"").strip() or EMPTY_SIDECAR)
        history = dict(json.loads(next(iter(sidecar.get_values(HISTORY_PROPERTY)), "{}")))
        current = {name: sidecar.get_values(name) for name in CONTAINERS}
        if any(set(history.get(name, [])) - set(values) for name, values in current.items()):
            return False
        kept = {name: [v for v in values if v not in history.get(name, [])] for name, values in current.items()}
        added = {name: [keyword for keyword in keywords[name] if keyword not in kept[name]] for name in CONTAINERS}
        if added == history:
            return False
        for name, container in CONTAINERS.items():
            sidecar.set_values(name, kept[name] + added[name], container)
        sidecar.set_values(HISTORY_PROPERTY, [json.dumps(added)])
        content = sidecar.document.toxml(encoding="utf-8")
    except (OSError, ExpatError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise PartnetError(f"{path}: it cannot be read as XMP ({error}), and was left unchanged.") from error
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)
    return True


class _Sidecar:
    """The top-level properties of an XMP packet. The DOM keeps prefixes, comments and processing instructions."""

    def __init__(self, content: bytes) -> None:
        self.document = minidom.parseString(content)
        roots = self.document.getElementsByTagNameNS(RDF, "RDF")
        if not roots:
            raise ValueError("it has no rdf:RDF element")
        self._descriptions = _get_children(roots[0], RDF, "Description")
        if not self._descriptions:
            description = self._create_element("rdf:Description", roots[0])
            description.setAttributeNS(RDF, "rdf:about", "")
            self._descriptions.append(description)

    def get_values(self, name: str) -> list[str]:
        """Return the items of an array, or the value of a simple property, whether attribute or element."""
        namespace, local_name = _split_name(name)
        values = []
        for description in self._descriptions:
            values.append(description.getAttributeNS(namespace, local_name))
            for element in _get_children(description, namespace, local_name):
                for item in element.getElementsByTagNameNS(RDF, "li") or [element]:
                    values.append("".join(node.data for node in item.childNodes if isinstance(node, minidom.Text)))
        return [value for value in values if value.strip()]

    def set_values(self, name: str, values: list[str], container: str | None = None) -> None:
        """Replace a property by an array of the kind `container`, or by a simple value."""
        namespace, local_name = _split_name(name)
        for description in self._descriptions:
            if description.hasAttributeNS(namespace, local_name):
                description.removeAttributeNS(namespace, local_name)
            for element in _get_children(description, namespace, local_name):
                description.removeChild(element)
        parent = self._create_element(name, self._descriptions[0])
        if container:
            parent = self._create_element(f"rdf:{container}", parent)
        for value in values:
            item = self._create_element("rdf:li", parent) if container else parent
            item.appendChild(self.document.createTextNode(value))

    def _create_element(self, name: str, parent: minidom.Element) -> minidom.Element:
        """Append an element, and declare its prefix unless an ancestor binds it to the same namespace."""
        prefix = name.partition(":")[0]
        element = self.document.createElementNS(NAMESPACES[prefix], name)
        ancestor: object = parent
        while isinstance(ancestor, minidom.Element) and not ancestor.hasAttribute(f"xmlns:{prefix}"):
            ancestor = ancestor.parentNode
        if not isinstance(ancestor, minidom.Element):
            parent.setAttribute(f"xmlns:{prefix}", NAMESPACES[prefix])
        elif ancestor.getAttribute(f"xmlns:{prefix}") != NAMESPACES[prefix]:
            element.setAttribute(f"xmlns:{prefix}", NAMESPACES[prefix])
        parent.appendChild(element)
        return element


def _split_name(name: str) -> tuple[str, str]:
    prefix, _, local_name = name.partition(":")
    return NAMESPACES[prefix], local_name


def _get_children(parent: minidom.Element, namespace: str, local_name: str) -> list[minidom.Element]:
    return [
        node
        for node in parent.childNodes
        if isinstance(node, minidom.Element) and (node.namespaceURI, node.localName) == (namespace, local_name)
    ]
