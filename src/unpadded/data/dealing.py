"""The name by which the first release pickled a sampler's `Partitioner`."""

from unpadded.data.partition import Partitioner

Dealer = Partitioner
