"""Digests of an export's rows, so that a test need not keep the rows themselves."""

import csv
import hashlib
import io
import json


def rows_of(format, text):
    return json.loads(text)["rows"] if format == "json" else list(csv.DictReader(io.StringIO(text)))


def digest_of(rows, columns):
    values = [[row[name] for name in columns] for row in rows]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
