"""Defines how a pod's compiler caches pass through the operator, as questions on the topic `cache`.

A `machine` names a kind of CPU, and an archive holds one `directory`. Data is in base64.

    {machine, has}                              -> [[directory, id, bytes], …], but no id in `has`
    {machine, directory, id, offset}            -> a part of that archive, or null if it is gone
    {machine, directory, size}                  -> an id for an upload, or null if none is wanted
    {machine, directory, id, data, last}        -> whether the operator had room for this part

`size` is the total of the files in the directory. The operator keeps the largest directory.
"""

TOPIC = "cache"
PART_BYTES = 256 << 10
MAX_JOB_BYTES = 64 << 20  # of all archives of one job
