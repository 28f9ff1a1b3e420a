"""The known causes of failures, the patterns that identify them, and advice for each cause."""

from typing import NamedTuple

EXCEPTION, EXIT, SIGNAL, HANG = "Exception", "Exit", "Signal", "Hang"
STARTED_OVER, NOT_FINITE = "StartedOver", "NotFinite"
OUT_OF_MEMORY, MISSING_COMMAND = "OutOfMemory", "MissingCommand"
EVICTION, NODE_LOSS = "Eviction", "NodeLoss"
EVICTED, RESIZED, FALLBACK = "Evicted", "Resized", "Fallback"  # reasons of incidents
EARLY_EXIT, MISMATCH = "EarlyExit", "CollectiveMismatch"
PEER_LOST = "PeerLost"  # a secondary error; it is the cause only if no other is found


class CausePattern(NamedTuple):
    kind: str
    pattern: str
    advice: str = ""  # replaces the advice for its kind


# Searched for in a process's last error, ignoring case. The first that matches wins.
ERROR_PATTERNS = (
    CausePattern(
        "Hardware",
        r"uncorrectable (?:ECC|NVLink) error|\bXid\b.{0,40}\d|fallen off the bus|GPU is lost"
        r"|cudaErrorECCUncorrectable|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|HW Exception"
        r"|devices?(?:\(s\))? (?:is/)?are busy or unavailable|\[Errno 5\] Input/output error",
    ),
    CausePattern(
        "GpuOutOfMemory",
        r"(?:CUDA|HIP|XPU|MPS backend)(?: error:| failure)?(?: \d+)? '?out of memory"
        r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
        r"|OOM when allocating.{0,200}GPU|RESOURCE_EXHAUSTED: Out of memory"
        r"|Out of memory error on GPU",
    ),
    CausePattern(
        "DiskFull",
        r"(?:out of|insufficient) shared memory|unable to (?:write to file|allocate shared memory)"
        r"|/dev/shm/.{0,200}No space left",
        "Shared memory is full. Make /dev/shm larger, for example with an emptyDir of medium "
        "Memory, or use fewer DataLoader workers.",
    ),
    CausePattern(
        "DiskFull",
        r"No space left on device|Disk quota exceeded|local ephemeral storage"
        r"|ephemeral local storage|Usage of EmptyDir volume"
        r"|PytorchStreamWriter failed writing|inline_container\.cc.{0,20}unexpected pos",
    ),
    CausePattern(
        OUT_OF_MEMORY,
        r"\b(?:_Array)?MemoryError\b|std::bad_alloc|Cannot allocate memory|can't allocate memory"
        r"|DefaultCPUAllocator: not enough memory|OOM when allocating",
    ),
    CausePattern(
        OUT_OF_MEMORY,
        r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
        "A DataLoader worker was killed, most likely for lack of memory. Use fewer workers or a "
        "smaller prefetch_factor, or raise the memory limit.",
    ),
    CausePattern(
        EXCEPTION,
        r"DataLoader worker \(pid.{0,200} (?:is killed by signal|exited unexpectedly)",
        "A DataLoader worker died, so look at the dataset's code and not at this traceback. With "
        "num_workers=0 the traceback shows where the fault is.",
    ),
    CausePattern(
        "MissingModule",
        r"ModuleNotFoundError|No module named|cannot open shared object file",
    ),
    CausePattern(
        MISSING_COMMAND,
        r"command not found|: not found\s*\Z|can't open file .*\[Errno 2\]|\Acannot start "
        r"(?!the rendezvous)|executable file not found|\Ain _execute_child: FileNotFoundError",
    ),
    CausePattern(
        EXCEPTION,
        r"\b(?:FileNotFound|NotADirectory|IsADirectory|Permission)Error: ",
        "Check that path as the rank sees it. A relative path starts from workingDir, and a pod "
        "has only its image and its volumes.",
    ),
    CausePattern(
        MISMATCH,
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives",
    ),
    # A rank's wait timed out. The rank that it waited for is to blame.
    CausePattern(
        HANG,
        r"Timed out waiting \d+ms for|Application timeout caused pair closure"
        r"|Watchdog caught collective operation timeout|failed to pass monitoredBarrier"
        r"|DistStoreError: (?:Timed out|wait timeout|Socket Timeout)",
    ),
    CausePattern(
        PEER_LOST,
        r"Connection (?:reset|closed) by (?:remote )?peer|Broken pipe|Connection was likely closed"
        r"|Socket closed|connectFullMesh failed|remote process exit|ncclRemoteError"
        r"|gloo/transport/\S+\] (?:Read error|writev?|connect)"
        r"|errors_impl\.UnavailableError|PSUnavailableError|Error reported from /job:"
        r"|JAX distributed service detected fatal errors"
        r"|HorovodInternalError|Horovod detected that one or more processes exited"
        r"|Poll error condition|Ring Allreduce failed|Pull dense failed"
        r"|Failed to recv, got 0 bytes|DistNetworkError",
    ),
    CausePattern(
        "Nccl",
        r"NCCL error|nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalid(?:Usage|Argument)"
        r"|NCCL communicator was aborted",
    ),
)

# Searched for in the message of a job that cannot start.
START_PATTERNS = (
    # A supervisor of the last release says `folder`.
    CausePattern(
        MISSING_COMMAND,
        r"the command .* (?:was not found|is not executable)|working (?:directory|folder)",
    ),
    CausePattern(
        "MissingImage",
        r"the image .* cannot be pulled",
        "Check the image's name and tag, and the pod's imagePullSecrets.",
    ),
    CausePattern(
        "Unschedulable",
        r"its pod cannot be scheduled",
        "Request fewer resources, relax the pod's selectors, or lower minReplicas.",
    ),
    CausePattern(
        "Quota", r"exceeded quota", "Request fewer resources, or raise the namespace's quota."
    ),
    CausePattern(
        "CannotStart",
        r"its (?:pod|container \S+) cannot start|is forbidden|cannot be created",
        "Fix the problem in the message. `kubectl describe pod` shows more details.",
    ),
)

# By cause. Without an incident, by the job's reason or phase.
ADVICE = {
    EXCEPTION: "Fix the error above. If it happens only sometimes, raise runPolicy.backoffLimit.",
    STARTED_OVER: "If the job had written checkpoints, suspend it and copy them now. "
    "`paceline drill` checks whether the script resumes.",
    NOT_FINITE: "Go back to the last finite checkpoint. Look for a bad sample, a learning rate "
    "that is too high, or an overflow in half precision.",
    "ResizeReverted": "The job keeps the size that worked. Ask for another size, or fix the "
    "script and use `paceline restart`, which tries the new size again.",
    EXIT: "The program exited by itself, so its output should say why.",
    SIGNAL: "Something outside Paceline sent that signal. Find out what sent it.",
    OUT_OF_MEMORY: "Raise the memory limit, or use smaller batches or fewer DataLoader workers.",
    "GpuOutOfMemory": "Use smaller batches with gradient accumulation, mixed precision or "
    "activation checkpointing. Check that no other process uses the GPU.",
    "Nccl": "Run with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, the size of /dev/shm, "
    "and that each rank has a GPU of its own.",
    "Hardware": "Check that machine (dmesg, nvidia-smi -q), and run no jobs on it.",
    "DiskFull": "Free some disk space or request more, and keep fewer checkpoints.",
    MISSING_COMMAND: "Check the command, the working directory and PATH, or the image.",
    "MissingModule": "Install it for the job's interpreter or in its image, or fix PYTHONPATH.",
    EVICTION: "The job did not cause this. Save a checkpoint on SIGTERM to lose less work.",
    NODE_LOSS: "The job did not cause this. Check the machine. With minReplicas below replicas, "
    "training continues without the machine.",
    HANG: "Look for a collective that not every rank calls, or for what that rank waits for. If "
    "the pause is expected, raise the timeout that ended it.",
    "Standstill": "If every rank waits in a collective, a rank may have skipped an earlier "
    "collective, which TORCH_DISTRIBUTED_DEBUG=DETAIL shows, or the network has failed. If the "
    "pause is expected, raise the timeout that ended it.",
    MISMATCH: "The ranks called different collectives, and this rank only noticed it. Look for a "
    "collective under an `if`. TORCH_DISTRIBUTED_DEBUG=DETAIL names each rank's call.",
    FALLBACK: "A restart is slower than recovery in place, but it gives the same result.",
    "WaitingForRanks": "Add workers, or give horovodrun --network-interface and an -np equal to "
    "--min-np.",
    "SuspectedHang": "If the pause is expected, do nothing: this warning ends by itself. Otherwise "
    "use `paceline restart`, or set monitor.hangTimeoutSeconds.",
    "Straggler": "Check that replica's machine, and whether it has more data than other replicas.",
    "Queued": "See `paceline queue`. Lower minReplicas or the resources, or raise the priority.",
    "NeverFits": "Request fewer resources, or raise the quota. If pending pods make the cluster "
    "add nodes, the operator needs --quota-only.",
    "Held": "Only the administrator of the queues can change that. `paceline get queues` lists "
    "the queues.",
    "Drained": "The job starts again when its queue's stopPolicy is None.",
    "Preempted": "The job did not cause this, and starts again when there is capacity. Save a "
    "checkpoint on SIGTERM to lose less work. With minReplicas below replicas, the job can shrink "
    "instead.",
    "PlacementTimeout": "The job tries again by itself. Find out why its pods could not be "
    "scheduled, or lower minReplicas.",
    "Suspended": "Use `paceline resume`.",
    "Invalid": "Fix the manifest. `paceline validate` checks it.",
    "DeadlineExceeded": "Raise runPolicy.activeDeadlineSeconds.",
    "StartDeadlineExceeded": "Fix what the job waited for, or raise "
    "runPolicy.startDeadlineSeconds.",
    EARLY_EXIT: "Every rank must take part in every collective. Give every rank the same number "
    "of batches, and look for an early return.",
    PEER_LOST: "The only errors came from ranks that had lost a connection. Look for a fault in "
    "the network, or at the other end of that connection.",
}
_CRASH = "Native code crashed. Check that the versions of its libraries are compatible."
SIGNAL_ADVICE = {
    "SIGKILL": "Paceline did not send this signal. Most often the kernel did, because memory ran "
    "out. See `dmesg`.",
    "SIGSEGV": _CRASH,
    "SIGABRT": "Native code aborted. The end of its output should say why.",
    "SIGFPE": _CRASH,
    "SIGILL": "A library was built for a newer processor than this machine has.",
    "SIGBUS": "Most often /dev/shm is full, or a mapped file was truncated.",
}
