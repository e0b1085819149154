"""Files and catalog tables: locating inputs, and publishing results atomically.

The entry points are `atomic_publish.publish_result`, `stored.find_output` and
`file_listing.list_table_files`.

Read in this order:
- `file_systems`, `hadoop`, `hadoop_jvm`, `connect`: file access from the driver and from tasks.
- `location`, `resolver`: a path with its file system, which all other modules use.
- `manifest`, `accounting`, `table_properties`: the metadata of a finished output.
- `file_listing`, `catalog`, `input_versions`: listing inputs and pinning their versions.
- `locks`, `staging`, `parquet_writer`: a single writer stages a result.
- `directory_output`, `catalog_output`, `table_swap`, `atomic_publish`: committing the result.
- `stored`, `parquet_reader`: reading a finished output.
- `reloading`: loading inputs again when their files change.
"""

from kithgraph.runtime.directory_store import register_opener
from kithgraph.storage.resolver import resolve_location

register_opener(resolve_location)
