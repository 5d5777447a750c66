"""A verdict for each part: the images that share a serial number, from one or more cameras."""

from collections.abc import Mapping
from typing import Any

from faultline.reporting.counts import VERDICT_COUNT_COLUMNS
from faultline.storage.result_table import ResultTable

_PART_VIEWS = """
-- An image without a camera belongs to the only camera of its category, or else to the category.
create view part_images as
with only_cameras as (
    select category, any_value(camera) as only_camera from configured_cameras
    group by category having count(*) = 1)
select latest.* replace (coalesce(camera, only_camera, category, '') as camera)
from latest left join only_cameras using (category) where serial != '';

create view parts as
with present as materialized (select distinct serial, camera, category from part_images),
configured_serials as (
    select distinct serial from present semi join configured_cameras using (category)),
-- Where parts.cameras does not apply, a camera expects those that it has shared a part with.
unconfigured as (from present anti join configured_serials using (serial)),
companions as (
    select distinct one.camera, one.category, other.camera as companion
    from unconfigured as one join unconfigured as other using (serial)
    where other.category is not null),
missing as (
    select serial, camera
    from (from configured_serials cross join configured_cameras)
        anti join present using (serial, camera, category)
    union (
        select serial, companion from unconfigured join companions using (camera, category)
        except select serial, camera from present)),
missing_lists as (
    select serial, list(camera order by camera) as missing_cameras from missing group by serial),
worst as (
    select serial, count(*) as images, max(score) as score, max(taken_at) as taken_at,
        list(distinct camera order by camera) as cameras,
        max_by(defect_type, score) filter (verdict in ('review', 'reject')) as defect_type,
        bool_or(verdict = 'reject') as has_reject, bool_or(verdict = 'error') as has_error,
        bool_or(verdict = 'review') as has_review
    from part_images group by serial)
select serial,
    case when has_reject then 'reject'
        when has_error or missing_cameras is not null then 'error'
        when has_review then 'review' else 'pass' end as verdict,
    coalesce(missing_cameras, []) as missing_cameras, cameras, images, score, defect_type, taken_at
from worst left join missing_lists using (serial);
"""


def create_part_views(table: ResultTable, cameras: Mapping[str, str]) -> None:
    """Adds the views `parts` and `part_images`. `cameras` is the setting parts.cameras.

    A part's verdict is the worst of its images': reject, error, review, pass. A missing camera
    counts as an error.
    """
    table.db.execute(
        """create table configured_cameras as
        select unnest(?::varchar[]) as camera, unnest(?::varchar[]) as category""",
        [list(cameras), list(cameras.values())],
    )
    table.db.execute(_PART_VIEWS)


def count_parts(table: ResultTable, view: str = "parts") -> dict[str, Any]:
    sql = f"select {VERDICT_COUNT_COLUMNS} from query_table(?)"
    return table.run_query(sql, view)[0]


def list_failed_parts(table: ResultTable, limit: int, view: str = "parts") -> list[dict[str, Any]]:
    """The newest parts whose verdict is not `pass`."""
    sql = "from query_table(?) where verdict != 'pass' order by taken_at desc, serial limit ?"
    return table.run_query(sql, view, limit)


def find_part(table: ResultTable, serial: str) -> dict[str, Any] | None:
    """The part's row, with its images' rows as `views`."""
    if not (rows := table.run_query("from parts where serial = ?", serial)):
        return None
    sql = "from part_images where serial = ? order by camera, taken_at"
    return rows[0] | {"views": table.run_query(sql, serial)}
