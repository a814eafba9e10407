"""Writes the Feeder of each built-in from its table: python -m pydsse.opendss.store_builtins"""

from pydsse.opendss import builtin
from pydsse.opendss.reader import read_feeder
from pydsse.storage.records import write_record

if __name__ == "__main__":
    for name in builtin.NAMES:
        write_record(read_feeder(name), builtin.stored_path(name))
