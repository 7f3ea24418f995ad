"""Telling a network disk from a local one."""

import re
from pathlib import Path

_MOUNTS = Path("/proc/self/mounts")
_NETWORK_KINDS = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|beegfs|ceph|afs|panfs|wekafs|ocfs2|gfs2|cvfs"
    r"|fuse\.(sshfs|gcsfuse|s3fs|mount-s3|rclone|drive|glusterfs|ceph(-fuse)?|juicefs|daos)"
)


def network_file_system(path: Path) -> str | None:
    """Return the kind of the file system that `path` is on, if that is a network's. Linux only."""
    try:
        lines = _MOUNTS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    kinds = {}  # Of two mounts in one place, the later hides the earlier.
    for _, place, kind, *_ in map(str.split, lines):
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place))] = kind
    real = path.resolve()
    kind = next((kinds[place] for place in (real, *real.parents) if place in kinds), "")
    return kind if _NETWORK_KINDS.fullmatch(kind) else None
