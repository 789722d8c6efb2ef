//! The polygon of BYPOLYGON. Its edges are straight lines in the plane of longitude and latitude, so none crosses the
//! antimeridian.

use std::f64::consts::PI;

use super::geohash::{MAX_LATITUDE, Point};

/// A polygon, which may be concave or intersect itself.
#[derive(Debug)]
pub struct Polygon {
    vertices: Vec<Point>,
    /// The minimum longitude and latitude of the vertices.
    pub south_west: Point,
    /// The maximum longitude and latitude of the vertices.
    pub north_east: Point,
}

impl Polygon {
    /// Creates a polygon whose last vertex connects to the first. `vertices` must not be empty.
    pub fn new(vertices: Vec<Point>) -> Self {
        let [south_west, north_east] = [f64::min, f64::max].map(|select| {
            vertices.iter().fold(vertices[0], |corner, vertex| Point {
                longitude: select(corner.longitude, vertex.longitude),
                latitude: select(corner.latitude, vertex.latitude),
            })
        });
        Self { vertices, south_west, north_east }
    }

    pub fn vertex_count(&self) -> usize {
        self.vertices.len()
    }

    /// Returns the midpoint of the bounding box.
    pub fn get_box_center(&self) -> Point {
        let Self { south_west, north_east, .. } = self;
        Point {
            longitude: (south_west.longitude + north_east.longitude) / 2.0,
            latitude: (south_west.latitude + north_east.latitude) / 2.0,
        }
    }

    /// Returns the point that distances are measured from: the direction of the sum of the vertices' unit vectors, or
    /// the center of the bounding box if that direction is outside the geohash grid.
    pub fn compute_centroid(&self) -> Point {
        let [x, y, z] = self.vertices.iter().fold([0.0; 3], |[x, y, z], vertex| {
            let (longitude, latitude) = (vertex.longitude.to_radians(), vertex.latitude.to_radians());
            [x + latitude.cos() * longitude.cos(), y + latitude.cos() * longitude.sin(), z + latitude.sin()]
        });
        let [longitude, latitude] = [y.atan2(x), z.atan2((x * x + y * y).sqrt())].map(|angle| angle / (PI / 180.0));
        if latitude.abs() > MAX_LATITUDE { self.get_box_center() } else { Point { longitude, latitude } }
    }

    /// Returns the maximum distance in meters from `center` to a corner of the bounding box.
    pub fn compute_radius_bound(&self, center: Point) -> f64 {
        let Self { south_west, north_east, .. } = *self;
        let north_west = Point { latitude: north_east.latitude, ..south_west };
        let south_east = Point { latitude: south_west.latitude, ..north_east };
        let corners = [south_west, north_east, north_west, south_east];
        corners.into_iter().map(center.build_distance_function()).fold(0.0, f64::max)
    }

    /// Returns true if a ray from `point` to the east crosses an odd number of edges.
    pub fn contains_point(&self, point: Point) -> bool {
        let crosses_ray = |start: &Point, end: &Point| {
            (start.latitude > point.latitude) != (end.latitude > point.latitude) && {
                let scaled_offset = (start.longitude - end.longitude) * (point.latitude - end.latitude);
                point.longitude < end.longitude + scaled_offset / (start.latitude - end.latitude)
            }
        };
        let crossing_count = self.vertices.array_windows().filter(|[start, end]| crosses_ray(start, end)).count();
        (crossing_count % 2 == 1) != crosses_ray(&self.vertices[self.vertices.len() - 1], &self.vertices[0])
    }
}
