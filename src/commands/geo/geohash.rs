//! Coordinates, and the geohash grid that encodes them as sorted set scores.
//!
//! A score interleaves the bits of a row and a column, so each cell of a coarser grid is one contiguous score range.
//! Scores and distances are stored and returned at full precision, so the order of the floating-point operations here
//! matters.

use std::ops::{Range, RangeInclusive};

use crate::engine::{Args, Result};

pub const EARTH_RADIUS_METERS: f64 = 6_372_797.560_856;

/// Number of bits per coordinate in a score.
pub const MAX_LEVEL: u32 = 26;

const MAX_LONGITUDE: f64 = 180.0;

/// Latitude limit of the Web Mercator projection.
pub const MAX_LATITUDE: f64 = 85.051_128_78;

/// Coordinates in degrees.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

impl Point {
    /// Parses the longitude at `index` and the latitude at `index + 1`.
    pub fn parse(args: &Args, index: usize) -> Result<Self> {
        let (longitude, latitude) = (args.parse_double(index)?, args.parse_double(index + 1)?);
        if longitude.abs() > MAX_LONGITUDE || latitude.abs() > MAX_LATITUDE {
            return Err(format!("ERR invalid longitude,latitude pair {longitude:.6},{latitude:.6}").into());
        }
        Ok(Self { longitude, latitude })
    }

    /// Returns the center of the cell that `score` encodes. ZADD can store any number, so every score must decode.
    pub fn from_score(score: f64) -> Self {
        let bits = match score {
            ..0.0 => score as i64 as u64,
            _ if score < u64::MAX as f64 => score as u64,
            _ => 0,
        };
        let cell = GeohashCell { column: extract_even_bits(bits >> 1), row: extract_even_bits(bits), level: MAX_LEVEL };
        let compute_midpoint =
            |degree_range: Range<f64>, limit: f64| ((degree_range.start + degree_range.end) / 2.0).clamp(-limit, limit);
        Self {
            longitude: compute_midpoint(cell.longitude_range(), MAX_LONGITUDE),
            latitude: compute_midpoint(cell.latitude_range(), MAX_LATITUDE),
        }
    }

    pub fn to_score(self) -> f64 {
        GeohashCell::from_point(self, MAX_LEVEL).interleave_bits() as f64
    }

    /// Returns the standard geohash, whose latitude range is -90 to 90. The 52 bits fill 10 of its 11 characters.
    pub fn to_geohash(self) -> [u8; 11] {
        let bits = GeohashCell {
            row: encode_coordinate(self.latitude, 90.0, MAX_LEVEL),
            ..GeohashCell::from_point(self, MAX_LEVEL)
        }
        .interleave_bits();
        let get_base32_digit = |index| if index < 10 { (bits >> (47 - index * 5)) as usize & 31 } else { 0 };
        std::array::from_fn(|index| b"0123456789bcdefghjkmnpqrstuvwxyz"[get_base32_digit(index)])
    }

    /// Returns the distance in meters to `latitude` along the meridian.
    pub fn distance_to_latitude(self, latitude: f64) -> f64 {
        EARTH_RADIUS_METERS * (latitude.to_radians() - self.latitude.to_radians()).abs()
    }

    /// Returns the haversine distance in meters to `other`.
    pub fn distance_to(self, other: Self) -> f64 {
        self.build_distance_function()(other)
    }

    /// Returns [`Point::distance_to`] as a function, for computing many distances from this point.
    #[inline]
    pub fn build_distance_function(self) -> impl Fn(Self) -> f64 {
        let from_latitude = self.latitude.to_radians();
        let cos_from_latitude = from_latitude.cos();
        move |other| {
            let sin_half_longitude_delta = ((other.longitude.to_radians() - self.longitude.to_radians()) / 2.0).sin();
            if sin_half_longitude_delta == 0.0 {
                return self.distance_to_latitude(other.latitude);
            }
            let to_latitude = other.latitude.to_radians();
            let sin_half_latitude_delta = ((to_latitude - from_latitude) / 2.0).sin();
            2.0 * EARTH_RADIUS_METERS
                * (sin_half_latitude_delta * sin_half_latitude_delta
                    + cos_from_latitude * to_latitude.cos() * sin_half_longitude_delta * sin_half_longitude_delta)
                    .sqrt()
                    .asin()
        }
    }
}

/// A rectangle of the finest grid. Its bounds are interleaved like scores, so a score is tested without decoding it.
#[derive(Clone, Copy, Debug)]
pub struct GridRectangle {
    south_west_bits: u64,
    north_east_bits: u64,
}

impl GridRectangle {
    /// Returns a rectangle that contains every point within the given degrees of `center`. If it would cross the
    /// antimeridian, it contains all longitudes.
    pub fn from_center(center: Point, longitude_delta: f64, latitude_delta: f64) -> Self {
        let is_wrapping = center.longitude.abs() + longitude_delta >= MAX_LONGITUDE;
        let longitude_delta = if is_wrapping { f64::INFINITY } else { longitude_delta };
        let [south_west_bits, north_east_bits] = [-1.0, 1.0].map(|sign| {
            // A row or column beyond the end of the grid decodes to the limit.
            let latitude = center.latitude + sign * latitude_delta;
            let latitude = if latitude >= MAX_LATITUDE { f64::INFINITY } else { latitude };
            let corner = Point { longitude: center.longitude + sign * longitude_delta, latitude };
            GeohashCell::from_point(corner, MAX_LEVEL).interleave_bits()
        });
        Self { south_west_bits, north_east_bits }
    }

    /// Returns the narrowest score range that contains the rectangle's part of `cell`, or `None` if there is no part.
    pub fn clip_score_range(self, cell: GeohashCell) -> Option<Range<f64>> {
        let cell_bits = cell.get_bit_range();
        let clip_axis = |mask: u64| {
            let low_bits = (cell_bits.start & mask).max(self.south_west_bits & mask);
            let high_bits = ((cell_bits.end - 1) & mask).min(self.north_east_bits & mask);
            (low_bits <= high_bits).then_some((low_bits, high_bits))
        };
        let (rows, columns) = (clip_axis(ROW_BITS_MASK)?, clip_axis(!ROW_BITS_MASK)?);
        Some((rows.0 | columns.0) as f64..((rows.1 | columns.1) + 1) as f64)
    }

    /// Returns false only if no score in `scores` is in the rectangle. `scores` must be one score, or an aligned range
    /// of mantissas, so that its ends are two corners of a cell.
    #[inline]
    pub fn intersects(self, scores: RangeInclusive<f64>) -> bool {
        let [low_bits, high_bits] = [*scores.start(), *scores.end()].map(|score| score as i64 as u64);
        let intersects_on_axis = |mask: u64| {
            (low_bits & mask <= self.north_east_bits & mask) & (high_bits & mask >= self.south_west_bits & mask)
        };
        intersects_on_axis(ROW_BITS_MASK) & intersects_on_axis(!ROW_BITS_MASK)
    }
}

/// A cell of the grid with `2^level` rows and `2^level` columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeohashCell {
    column: u32,
    row: u32,
    level: u32,
}

impl GeohashCell {
    pub fn from_point(point: Point, level: u32) -> Self {
        let column = encode_coordinate(point.longitude, MAX_LONGITUDE, level);
        Self { column, row: encode_coordinate(point.latitude, MAX_LATITUDE, level), level }
    }

    /// Returns the cell `east` columns and `north` rows away. The grid wraps around at its edges.
    pub fn offset_by(self, east: i32, north: i32) -> Self {
        let apply_offset = |position: u32, delta| {
            if delta == 0 { position } else { position.wrapping_add_signed(delta) % (1 << self.level) }
        };
        Self { column: apply_offset(self.column, east), row: apply_offset(self.row, north), ..self }
    }

    pub fn longitude_range(self) -> Range<f64> {
        decode_coordinate(self.column, MAX_LONGITUDE, self.level)
    }

    pub fn latitude_range(self) -> Range<f64> {
        decode_coordinate(self.row, MAX_LATITUDE, self.level)
    }

    /// Returns the nearest cell of the grid. The maximum longitude and latitude encode to a cell beyond it.
    pub fn clamp_to_grid(self) -> Self {
        let max_position = (1 << self.level) - 1;
        Self { column: self.column.min(max_position), row: self.row.min(max_position), ..self }
    }

    /// Returns true if this cell and its eight neighbors, without wrapping, contain the box with the given corners.
    pub fn covers_with_neighbors(self, south_west: Point, north_east: Point) -> bool {
        let (first, last) = (Self::from_point(south_west, self.level), Self::from_point(north_east, self.level));
        [first, last].iter().all(|cell| cell.column.abs_diff(self.column) <= 1 && cell.row.abs_diff(self.row) <= 1)
    }

    /// Returns the four cells of the next level that form this cell, in score order, unless this is the finest level.
    pub fn split_into_quadrants(self) -> Option<[Self; 4]> {
        let get_quadrant =
            |(east, north)| Self { column: 2 * self.column + east, row: 2 * self.row + north, level: self.level + 1 };
        (self.level < MAX_LEVEL).then(|| [(0, 0), (0, 1), (1, 0), (1, 1)].map(get_quadrant))
    }

    /// Returns the scores of the points in this cell, as integers.
    pub fn get_bit_range(self) -> Range<u64> {
        let shift = 2 * (MAX_LEVEL - self.level);
        self.interleave_bits() << shift..(self.interleave_bits() + 1) << shift
    }

    fn interleave_bits(self) -> u64 {
        spread_bits(self.column) << 1 | spread_bits(self.row)
    }
}

/// Divides `-limit..limit` into `2^level` intervals and returns the index of the one that contains `degrees`.
fn encode_coordinate(degrees: f64, limit: f64, level: u32) -> u32 {
    ((degrees + limit) / (2.0 * limit) * f64::from(1 << level)) as u32
}

fn decode_coordinate(position: u32, limit: f64, level: u32) -> Range<f64> {
    let compute_boundary = |position: u32| -limit + f64::from(position) / f64::from(1 << level) * (2.0 * limit);
    compute_boundary(position)..compute_boundary(position.wrapping_add(1))
}

/// The mask at `index` alternates runs of `2^index` ones and `2^index` zeros.
const INTERLEAVE_MASKS: [u64; 6] =
    [u64::MAX / 3, u64::MAX / 5, u64::MAX / 17, u64::MAX / 257, u64::MAX / 65_537, 0xffff_ffff];

/// The bits of a score that encode the row. The others encode the column.
const ROW_BITS_MASK: u64 = INTERLEAVE_MASKS[0];

/// Moves bit `n` to bit `2n`.
fn spread_bits(number: u32) -> u64 {
    (0..5).rev().fold(number.into(), |bits, index| (bits | bits << (1 << index)) & INTERLEAVE_MASKS[index])
}

/// The inverse of [`spread_bits`].
fn extract_even_bits(bits: u64) -> u32 {
    (0..5).fold(bits & INTERLEAVE_MASKS[0], |bits, index| (bits | bits >> (1 << index)) & INTERLEAVE_MASKS[index + 1])
        as u32
}
