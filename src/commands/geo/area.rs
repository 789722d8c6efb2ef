//! The search area and the geohash cells that cover it.
//!
//! The grid level (bits per coordinate, Redis's `step`) is chosen so that the center cell and its eight neighbors cover
//! the area. Unsorted results follow the order of those cells. That order matches Redis's, so unsorted replies and
//! `COUNT n ANY` return the same members.

use std::f64::consts::PI;

use super::geohash::{EARTH_RADIUS_METERS, GeohashCell, GridRectangle, MAX_LEVEL, Point};
use super::polygon::Polygon;

/// Half the width of the Mercator projection.
const MERCATOR_HALF_WIDTH_METERS: f64 = 20_037_726.37;

/// A margin that exceeds all rounding errors in a coordinate.
const MARGIN_DEGREES: f64 = 1e-9;

/// (east, north) offsets of the center cell and its eight neighbors.
const NEIGHBOR_OFFSETS: [(i32, i32); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

/// Dimensions are in meters.
#[derive(Clone, Copy, Debug)]
pub enum Shape<'a> {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
    Polygon(&'a Polygon),
}

#[derive(Clone, Copy, Debug)]
pub struct SearchArea<'a> {
    pub center: Point,
    pub shape: Shape<'a>,
}

impl SearchArea<'_> {
    /// Returns a function that computes the distance in meters from the center to a point, or `None` if the point is
    /// outside the area.
    #[inline]
    pub fn build_distance_filter(self) -> impl Fn(Point) -> Option<f64> {
        let compute_distance = self.center.build_distance_function();
        move |point| match self.shape {
            Shape::Circle { radius } => Some(compute_distance(point)).filter(|&distance| distance <= radius),
            Shape::Box { width, height } => {
                let point_on_center_meridian = Point { latitude: point.latitude, ..self.center };
                let is_inside = self.center.distance_to_latitude(point.latitude) <= height / 2.0
                    && point.distance_to(point_on_center_meridian) <= width / 2.0;
                is_inside.then(|| compute_distance(point))
            }
            Shape::Polygon(polygon) => polygon.contains_point(point).then(|| compute_distance(point)),
        }
    }

    /// Returns a rectangle that contains every point of the area.
    pub fn get_bounding_rectangle(&self) -> GridRectangle {
        // The added meter exceeds all rounding errors.
        let to_angle = |meters: f64| (meters + 1.0) / EARTH_RADIUS_METERS;
        let latitude = self.center.latitude.abs().to_radians();
        let (latitude_delta, longitude_delta) = match self.shape {
            Shape::Circle { radius } => (to_angle(radius), (to_angle(radius).sin() / latitude.cos()).asin()),
            Shape::Box { width, height } => {
                let (latitude_delta, half_angle) =
                    (to_angle(height / 2.0), (to_angle(width / 2.0) / 2.0).min(PI / 2.0));
                (latitude_delta, 2.0 * (half_angle.sin() / (latitude + latitude_delta).cos()).min(1.0).asin())
            }
            Shape::Polygon(polygon) => {
                let (center, corner) = (polygon.get_box_center(), polygon.north_east);
                let longitude_delta = corner.longitude - center.longitude + MARGIN_DEGREES;
                let latitude_delta = corner.latitude - center.latitude + MARGIN_DEGREES;
                return GridRectangle::from_center(center, longitude_delta, latitude_delta);
            }
        };
        // An area that contains a pole intersects every meridian.
        let longitude_delta = if latitude + latitude_delta < 1.5 { longitude_delta } else { f64::INFINITY };
        GridRectangle::from_center(self.center, longitude_delta.to_degrees(), latitude_delta.to_degrees())
    }

    /// Returns the west, east, south and north bounds that select the covering cells, and a bound on the distance in
    /// meters from the center to any point of the area.
    fn estimate_bounds(&self) -> ([f64; 4], f64) {
        let Point { longitude, latitude } = self.center;
        let (half_width, half_height, radius_bound) = match self.shape {
            Shape::Circle { radius } => (radius, radius, radius),
            Shape::Box { width, height } => (width / 2.0, height / 2.0, (width / 2.0).hypot(height / 2.0)),
            Shape::Polygon(polygon @ Polygon { south_west, north_east, .. }) => {
                let bounds = [south_west.longitude, north_east.longitude, south_west.latitude, north_east.latitude];
                return (bounds, polygon.compute_radius_bound(self.center));
            }
        };
        let to_degrees = |radians: f64| radians / (PI / 180.0);
        let latitude_delta = to_degrees(half_height / EARTH_RADIUS_METERS);
        // A degree of longitude is shortest on the edge nearest to the pole.
        let polar_edge_latitude = if latitude < 0.0 { latitude - latitude_delta } else { latitude + latitude_delta };
        let longitude_delta = to_degrees(half_width / EARTH_RADIUS_METERS / polar_edge_latitude.to_radians().cos());
        let (west, east) = (longitude - longitude_delta, longitude + longitude_delta);
        ([west, east, latitude - latitude_delta, latitude + latitude_delta], radius_bound)
    }

    /// Returns up to nine distinct cells that together contain every point of the area.
    pub fn get_covering_cells(&self) -> Vec<GeohashCell> {
        let ([west, east, south, north], radius_bound) = self.estimate_bounds();
        let mut level = estimate_level(radius_bound, self.center.latitude);
        let initial_cell = GeohashCell::from_point(self.center, level);
        let is_too_small = initial_cell.offset_by(0, 1).latitude_range().end < north
            || initial_cell.offset_by(0, -1).latitude_range().start > south
            || initial_cell.offset_by(1, 0).longitude_range().end < east
            || initial_cell.offset_by(-1, 0).longitude_range().start > west;
        level -= u32::from(is_too_small && level > 1);

        let mut center_cell = GeohashCell::from_point(self.center, level);
        // A polygon can be much wider than the distances to its corners imply, and need not contain its centroid.
        if let Shape::Polygon(polygon) = self.shape {
            while level > 1 && !center_cell.covers_with_neighbors(polygon.south_west, polygon.north_east) {
                level -= 1;
                center_cell = GeohashCell::from_point(self.center, level);
            }
            center_cell = center_cell.clamp_to_grid();
        }
        let is_outside_bounds = |(east_offset, north_offset)| {
            (north_offset < 0 && center_cell.latitude_range().start < south)
                || (north_offset > 0 && center_cell.latitude_range().end > north)
                || (east_offset < 0 && center_cell.longitude_range().start < west)
                || (east_offset > 0 && center_cell.longitude_range().end > east)
        };
        let mut cells = Vec::with_capacity(NEIGHBOR_OFFSETS.len());
        for offset in NEIGHBOR_OFFSETS.into_iter().filter(|&offset| level == 1 || !is_outside_bounds(offset)) {
            let cell = center_cell.offset_by(offset.0, offset.1);
            if !cells.contains(&cell) {
                cells.push(cell);
            }
        }
        cells
    }
}

/// Returns the level whose cells are a few times `radius_bound` meters wide at `latitude`.
fn estimate_level(radius_bound: f64, latitude: f64) -> u32 {
    let doubled_radii = std::iter::successors(Some(radius_bound), |radius_bound| Some(radius_bound * 2.0));
    let doubling_count = doubled_radii
        .take(2 * MAX_LEVEL as usize)
        .take_while(|&radius_bound| radius_bound < MERCATOR_HALF_WIDTH_METERS)
        .count() as u32;
    let level_margin = 1 + u32::from(latitude.abs() > 66.0) + u32::from(latitude.abs() > 80.0);
    doubling_count.saturating_sub(level_margin).clamp(1, MAX_LEVEL)
}
