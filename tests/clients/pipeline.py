"""Loads the changes to `docket` since the last run with dlt.

usage: pipeline.py SOURCE_URL DESTINATION_URL
"""
import sys

import dlt
from dlt.sources.credentials import ConnectionStringCredentials
from pg_replication import replication_resource
from pg_replication.helpers import init_replication


def load(source: ConnectionStringCredentials, destination: str) -> None:
    init_replication("dlt", "dlt", "public", "docket", source)
    pipeline = dlt.pipeline("courts", destination=dlt.destinations.postgres(destination), dataset_name="courts")
    pipeline.run(replication_resource("dlt", "dlt", source))


load(ConnectionStringCredentials(sys.argv[1]), sys.argv[2])
