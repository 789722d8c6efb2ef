//! Collects the members of a sorted set that are inside a search area.
//!
//! Only the scores within a bounding rectangle are decoded. A search for the nearest members shrinks that rectangle as
//! it finds them.

use std::cell::Cell;
use std::cmp::Ordering;
use std::ops::ControlFlow;

use super::area::{SearchArea, Shape};
use super::geohash::{GeohashCell, GridRectangle, Point};
use super::query::GeoQuery;
use crate::commands::partial_sort::sort_window;
use crate::engine::Result;
use crate::store::sorted_set::{ScoredMember, SortedSetRef};

/// A cell with more members is searched by quadrant, which costs about as much as testing that many scores. It is low
/// in tests, so that small sets exercise it.
const MAX_SCANNED_CELL_MEMBERS: usize = if cfg!(test) { 16 } else { 192 };
/// The work of testing, sorting and formatting one member, relative to reading one.
const MEMBER_WORK: usize = 8;
/// The number of polygon edges that are tested in the time of reading one member.
const EDGES_PER_WORK_UNIT: usize = 16;
/// Enough that a typical search does not reallocate its matches.
const INITIAL_MATCH_CAPACITY: usize = 64;
/// The minimum number of matches that are added between two selections of the nearest.
const MIN_SELECTION_INTERVAL: usize = 8;

pub struct GeoMatch<'a> {
    pub member: &'a [u8],
    pub score: f64,
    pub distance_meters: f64,
    /// Index in scan order. Breaks ties between matches at equal distance.
    scan_index: usize,
}

impl GeoMatch<'_> {
    fn compare_by_distance(&self, other: &Self, is_descending: bool) -> Ordering {
        let order = self.distance_meters.total_cmp(&other.distance_meters);
        if is_descending { order.reverse() } else { order }.then(self.scan_index.cmp(&other.scan_index))
    }
}

/// Returns the members inside `area`, sorted and limited as `query` specifies.
///
/// The number of members to test is not known in advance, so `check_work` receives the work so far before each one. Its
/// error ends the search.
pub fn find_matches<'a>(
    zset: SortedSetRef<'a>,
    area: SearchArea,
    query: &GeoQuery,
    check_work: impl Fn(usize) -> Result,
) -> Result<Vec<GeoMatch<'a>>> {
    let count = query.count.unwrap_or(usize::MAX);
    // COUNT without ANY implies ascending order.
    let descending = query.descending.or((query.count.is_some() && !query.accepts_any_matches).then_some(false));
    let selection_threshold = match descending {
        Some(false) => count.saturating_add(count.max(MIN_SELECTION_INTERVAL)),
        _ => usize::MAX,
    };
    let (rectangle, get_distance_if_inside) = (Cell::new(area.get_bounding_rectangle()), area.build_distance_filter());
    let (mut matches, mut match_count) = (Vec::with_capacity(INITIAL_MATCH_CAPACITY), 0);
    let vertex_count = query.polygon.as_ref().map_or(0, |polygon| polygon.vertex_count());
    let (mut work, member_work) = (0, MEMBER_WORK + vertex_count / EDGES_PER_WORK_UNIT);
    let mut add_if_inside = |(member, score)| {
        work += member_work;
        if check_work(work).is_err() {
            return ControlFlow::Break(());
        }
        let Some(distance_meters) = get_distance_if_inside(Point::from_score(score)) else {
            return ControlFlow::Continue(());
        };
        matches.push(GeoMatch { member, score, distance_meters, scan_index: match_count });
        match_count += 1;
        if matches.len() == selection_threshold {
            let (_, farthest_match, _) =
                matches.select_nth_unstable_by(count - 1, |left, right| left.compare_by_distance(right, false));
            let shape = Shape::Circle { radius: farthest_match.distance_meters };
            rectangle.set(SearchArea { shape, ..area }.get_bounding_rectangle());
            matches.truncate(count);
        }
        if query.accepts_any_matches && match_count == count {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    _ = area
        .get_covering_cells()
        .into_iter()
        .try_for_each(|cell| scan_cell(zset, cell, &rectangle, &mut add_if_inside));
    check_work(work)?;
    if let Some(descending) = descending {
        let window = sort_window(&mut matches, 0, count, |left, right| left.compare_by_distance(right, descending));
        matches.truncate(window.end);
    }
    Ok(matches)
}

/// Calls `visit` in score order on the members of `cell` that may be in `rectangle`, until it breaks. `visit` may
/// change `rectangle`.
fn scan_cell<'a>(
    zset: SortedSetRef<'a>,
    cell: GeohashCell,
    rectangle: &Cell<GridRectangle>,
    visit: &mut impl FnMut(ScoredMember<'a>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let Some(scores) = rectangle.get().clip_score_range(cell) else { return ControlFlow::Continue(()) };
    let ranks = zset.find_ranks_by_score(scores);
    match cell.split_into_quadrants().filter(|_| ranks.len() > MAX_SCANNED_CELL_MEMBERS) {
        Some(quadrants) => quadrants.into_iter().try_for_each(|quadrant| scan_cell(zset, quadrant, rectangle, visit)),
        None => zset.try_for_each_candidate(ranks, |scores| rectangle.get().intersects(scores), visit),
    }
}
