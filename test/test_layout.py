"""What import-linter cannot hold."""

from collections import defaultdict
from pathlib import Path

import rockgen


def test_no_two_source_files_share_a_name():
    package, places = Path(rockgen.__file__).parent, defaultdict(set)
    # Three of the package's folders are links, which a recursive glob does not follow by itself.
    for root in (package, package / "dialect", package / "passes", package / "tools"):
        for path in root.rglob("*.py"):
            places[path.name].add(path.resolve())
    del places["__init__.py"]
    assert "tosa_to_rock.py" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
