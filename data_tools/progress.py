"""The progress bar of every pass over files."""

from tqdm import tqdm


def byte_bar(activity: str | None, total: int) -> tqdm:
    """Drawn on a terminal only, so that redirected output stays clean; never without an `activity`."""
    return tqdm(
        desc=activity, total=total, unit="B", unit_scale=True, leave=False, disable=None if activity else True
    )
