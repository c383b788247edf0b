"""Runs Debezium's engine until standard input closes, and appends its events to a file.

usage: debezium.py PROPERTIES_AS_JSON EVENTS_FILE
"""
import json
import os
import sys
import threading
from collections.abc import Iterable

from pydbzengine import BasePythonChangeHandler, ChangeEvent, DebeziumJsonEngine


class Appender(BasePythonChangeHandler):
    def handleJsonBatch(self, records: Iterable[ChangeEvent]) -> None:
        values = (record.value() for record in records)
        with open(sys.argv[2], "a") as events:
            events.writelines(f"{value}\n" for value in values if value is not None)


def stop_when_asked() -> None:
    sys.stdin.read()
    asked.set()
    engine.close()
    os._exit(0)


engine = DebeziumJsonEngine(properties=json.loads(sys.argv[1]), handler=Appender())
asked = threading.Event()
stopper = threading.Thread(target=stop_when_asked)
stopper.start()
try:
    engine.run()
finally:
    if not asked.is_set():
        os._exit(1)
    stopper.join()
