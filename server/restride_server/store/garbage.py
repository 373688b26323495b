"""Removes what a killed publish or delete left in the store.

An object that no record names may belong to a publish that is still running, on any server. So it is removed only once
it is a day old, and no publish commits after half that time. The other half allows for clocks that differ.
"""

import time
from collections import defaultdict
from collections.abc import Iterable

from restride.errors import Error
from restride.reasons import Reason
from restride_server.store import records
from restride_server.store.catalog import Catalog, record_sizes
from restride_server.store.folder import PARTIAL_SUFFIX
from restride_server.store.objects import Listed, Objects
from restride_server.store.records import Record

GARBAGE_SECONDS = 24 * 3600
PUBLISH_SECONDS = GARBAGE_SECONDS // 2


def collect_garbage(objects: Objects, catalog: Catalog) -> int:
    """Returns how many objects it removed. Any number of processes may run it at once."""
    oldest = time.time() - GARBAGE_SECONDS
    uploads: dict[str, dict[str, list[Listed]]] = defaultdict(lambda: defaultdict(list))
    bundles, versions = list(objects.list(records.BUNDLES)), list(objects.list(records.VERSIONS))
    garbage = [each for each in bundles + versions if each.key.endswith(PARTIAL_SUFFIX)]
    for listed in bundles:
        if key := records.UPLOAD_KEY.fullmatch(listed.key):
            uploads[key[1]][key[2]].append(listed)
    sizes_bytes = record_sizes(versions)
    for name, by_id in uploads.items():
        numbers = catalog.note_listing(name, sizes_bytes[name])
        # With one upload for each version, there is no need to read the records.
        if len(by_id) == len(numbers):
            continue
        unnamed = {upload_id for upload_id, own in by_id.items() if any(listed.modified < oldest for listed in own)}
        # What looks like a tombstone may be a record that was cut short, so those are read before anything goes.
        for some in numbers, sizes_bytes[name].keys() - numbers:
            unnamed = _not_named(catalog, name, some, unnamed)
        garbage += [listed for upload_id in unnamed for listed in by_id[upload_id]]
    old = [listed.key for listed in garbage if listed.modified < oldest]
    for old_key in old:
        objects.delete(old_key)
    return len(old)


def _not_named(catalog: Catalog, name: str, numbers: Iterable[int], upload_ids: set[str]) -> set[str]:
    """Empty if a record cannot be understood, since it may name any of them."""
    try:
        found = [catalog.read(name, number) for number in numbers] if upload_ids else []
    except Error as error:
        if error.reason in (Reason.DAMAGED_STORE, Reason.NEWER_FORMAT):
            return set()
        raise
    return upload_ids - {record.upload_id for record in found if isinstance(record, Record)}
