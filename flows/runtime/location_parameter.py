"""The type of a flow parameter that takes a path or a URL."""

from typing import Annotated

from pydantic import PlainValidator

from tubeflow.storage.filesystem import Location, parse_location

#: As `Path`, Prefect would collapse the repeated slashes of a URL.
PathOrUrl = Annotated[Location, PlainValidator(parse_location, json_schema_input_type=str)]
