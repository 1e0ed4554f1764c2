"""Names for the data whose type only a user's file or a peer decides."""

from typing import Any

Cell = Any  # whatever a user puts in a column of prompts, in a batch's list column or in its `info`
Row = dict[str, Cell]
Json = Any  # a tree of JSON values, as parsed or to be written
JsonObject = dict[str, Json]
