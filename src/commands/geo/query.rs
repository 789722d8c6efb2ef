//! Argument parsing for GEOSEARCH, GEORADIUS and their variants, which express the same query in different syntaxes.

use super::area::{SearchArea, Shape};
use super::geohash::Point;
use super::polygon::Polygon;
use crate::engine::{Args, Error, Result, format_excerpt};
use crate::protocol::number::parse_f64;

/// The argument syntax of a search command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QuerySyntax {
    /// GEORADIUS: the center, as coordinates or a member, followed by the radius.
    Radius { by_member: bool, may_store: bool },
    /// GEOSEARCH: named options only. The destination key, if any, is the first argument.
    Search { has_destination: bool },
}

impl QuerySyntax {
    /// Returns the argument index of the key to search.
    pub fn source_key_index(self) -> usize {
        1 + usize::from(self == Self::Search { has_destination: true })
    }
}

/// The parsed search area and output options.
#[derive(Default)]
pub struct GeoQuery {
    center: Option<Point>,
    /// A circle or a box.
    shape: Option<Shape<'static>>,
    /// Excludes `center` and `shape`.
    pub polygon: Option<Polygon>,
    pub meters_per_unit: f64,
    /// True for farthest first, false for nearest first, `None` if no order was given.
    pub descending: Option<bool>,
    pub count: Option<usize>,
    /// ANY: stop at the first `count` matches, even if they are not the nearest.
    pub accepts_any_matches: bool,
    pub with_distance: bool,
    pub with_score: bool,
    pub with_point: bool,
    /// Argument index of the key that stores the results.
    pub destination_index: Option<usize>,
    pub stores_distance: bool,
}

/// Parses a distance unit and returns its length in meters.
pub fn parse_unit(name: &[u8]) -> Result<f64> {
    let units = [("m", 1.0), ("km", 1000.0), ("ft", 0.3048), ("mi", 1609.34)];
    let unit = units.into_iter().find(|(unit_name, _)| name.eq_ignore_ascii_case(unit_name.as_bytes()));
    unit.map(|(_, meters)| meters).ok_or(Error::new("ERR unsupported unit provided. please use M, KM, FT, MI"))
}

fn parse_length(text: &[u8], parameter_name: &str) -> Result<f64> {
    parse_f64(text).ok_or_else(|| format!("ERR need numeric {parameter_name}").into())
}

impl GeoQuery {
    /// Parses the arguments of a search command. `find_member` returns the coordinates of the member at an argument
    /// index; it is `None` if the source key does not exist.
    pub fn parse(
        args: &Args,
        syntax: QuerySyntax,
        find_member: Option<impl Fn(usize) -> Option<Point>>,
    ) -> Result<Self> {
        let resolve_member = |index| match &find_member {
            Some(find_member) => find_member(index).ok_or(Error::new("ERR could not decode requested zset member")),
            None => Ok(Point::default()),
        };
        let mut query = Self::default();
        let mut index = match syntax {
            QuerySyntax::Radius { by_member: true, .. } if find_member.is_none() => 5,
            QuerySyntax::Radius { by_member, .. } => {
                query.center = Some(if by_member { resolve_member(2)? } else { Point::parse(args, 2)? });
                query.parse_circle(args, if by_member { 3 } else { 4 })?
            }
            QuerySyntax::Search { has_destination } => {
                query.destination_index = has_destination.then_some(1);
                syntax.source_key_index() + 1
            }
        };
        let is_search = matches!(syntax, QuerySyntax::Search { .. });
        let may_store = matches!(syntax, QuerySyntax::Radius { may_store: true, .. });
        let mut is_from_member = None;
        while index < args.len() {
            let (option_index, next_index) = (index, index + 1);
            let is_option =
                |option, value_count| args.is_keyword(option_index, option) && option_index + value_count < args.len();
            index = if let Some(flag) = query.get_flag_mut(args, option_index, syntax) {
                *flag = true;
                next_index
            } else if is_option("asc", 0) || is_option("desc", 0) {
                query.descending = Some(is_option("desc", 0));
                next_index
            } else if is_option("count", 1) {
                args.parse_integer(next_index)?;
                query.count = Some(args.parse_count(next_index, 1, Error::new("ERR COUNT must be > 0"))?);
                next_index + 1
            } else if may_store && (is_option("store", 1) || is_option("storedist", 1)) {
                (query.destination_index, query.stores_distance) = (Some(next_index), is_option("storedist", 1));
                next_index + 1
            } else if is_search && is_option("bypolygon", 2) && query.center.is_none() && query.shape.is_none() {
                query.parse_polygon(args, next_index)?
            } else if query.polygon.is_some() {
                return Err(Error::SYNTAX);
            } else if is_search && is_option("frommember", 1) && is_from_member != Some(false) {
                (query.center, is_from_member) = (Some(resolve_member(next_index)?), Some(true));
                next_index + 1
            } else if is_search && is_option("fromlonlat", 2) && is_from_member != Some(true) {
                (query.center, is_from_member) = (Some(Point::parse(args, next_index)?), Some(false));
                next_index + 2
            } else if is_search && is_option("byradius", 2) && !matches!(query.shape, Some(Shape::Box { .. })) {
                query.parse_circle(args, next_index)?
            } else if is_search && is_option("bybox", 3) && !matches!(query.shape, Some(Shape::Circle { .. })) {
                query.parse_box(args, next_index)?
            } else {
                return Err(Error::SYNTAX);
            };
        }
        query.validate_options(args, is_search)?;
        Ok(query)
    }

    /// Returns the search area, which is always `Some` if the source key exists.
    pub fn to_search_area(&self) -> Option<SearchArea<'_>> {
        Some(match &self.polygon {
            Some(polygon) => SearchArea { center: polygon.compute_centroid(), shape: Shape::Polygon(polygon) },
            None => SearchArea { center: self.center?, shape: self.shape? },
        })
    }

    /// Returns the number of WITH* fields in the reply for each member.
    pub fn extra_field_count(&self) -> usize {
        usize::from(self.with_distance) + usize::from(self.with_score) + usize::from(self.with_point)
    }

    /// Returns the boolean field that the valueless option at `index` sets.
    fn get_flag_mut(&mut self, args: &Args, index: usize, syntax: QuerySyntax) -> Option<&mut bool> {
        Some(match () {
            () if args.is_keyword(index, "withdist") => &mut self.with_distance,
            () if args.is_keyword(index, "withhash") => &mut self.with_score,
            () if args.is_keyword(index, "withcoord") => &mut self.with_point,
            () if args.is_keyword(index, "any") => &mut self.accepts_any_matches,
            () if args.is_keyword(index, "storedist") && syntax == (QuerySyntax::Search { has_destination: true }) => {
                &mut self.stores_distance
            }
            () => return None,
        })
    }

    /// Parses `radius unit` at `index`. Returns the argument index after the unit.
    fn parse_circle(&mut self, args: &Args, index: usize) -> Result<usize> {
        let radius = parse_length(&args[index], "radius")?;
        if radius < 0.0 {
            return Err(Error::new("ERR radius cannot be negative"));
        }
        self.meters_per_unit = parse_unit(&args[index + 1])?;
        self.shape = Some(Shape::Circle { radius: radius * self.meters_per_unit });
        Ok(index + 2)
    }

    /// Parses `width height unit` at `index`. Returns the argument index after the unit.
    fn parse_box(&mut self, args: &Args, index: usize) -> Result<usize> {
        let (width, height) = (parse_length(&args[index], "width")?, parse_length(&args[index + 1], "height")?);
        if width < 0.0 || height < 0.0 {
            return Err(Error::new("ERR height or width cannot be negative"));
        }
        self.meters_per_unit = parse_unit(&args[index + 2])?;
        self.shape = Some(Shape::Box { width: width * self.meters_per_unit, height: height * self.meters_per_unit });
        Ok(index + 3)
    }

    /// Parses a vertex count at `index`, and the coordinates after it. Returns the argument index after those.
    fn parse_polygon(&mut self, args: &Args, index: usize) -> Result<usize> {
        let vertex_count = args.parse_integer_in_range(index, i32::MIN.into()..=i32::MAX.into());
        let vertex_count = vertex_count.or(Err(Error::new("ERR invalid number of vertices")))?;
        if !(3..=(args.len() - index - 1) as i64 / 2).contains(&vertex_count) {
            return Err(Error::new("ERR GEOSEARCH BYPOLYGON must have at least 3 vertices"));
        }
        let end = index + 1 + 2 * vertex_count as usize;
        let vertices = (index + 1..end).step_by(2).map(|index| Point::parse(args, index)).collect::<Result<_>>()?;
        (self.polygon, self.meters_per_unit) = (Some(Polygon::new(vertices)), 1.0);
        Ok(end)
    }

    fn validate_options(&self, args: &Args, is_search: bool) -> Result {
        let build_exactly_one_error = |alternatives| {
            format!("ERR exactly one of {alternatives} can be specified for {}", format_excerpt(&args[0])).into()
        };
        let needs_center_and_shape = is_search && self.polygon.is_none();
        Err(if self.destination_index.is_some() && self.extra_field_count() > 0 {
            let subject = if is_search { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            format!("ERR {subject} is not compatible with WITHDIST, WITHHASH and WITHCOORD options").into()
        } else if needs_center_and_shape && self.center.is_none() {
            build_exactly_one_error("FROMMEMBER or FROMLONLAT")
        } else if needs_center_and_shape && self.shape.is_none() {
            build_exactly_one_error("BYRADIUS and BYBOX")
        } else if self.accepts_any_matches && self.count.is_none() {
            Error::new("ERR the ANY argument requires COUNT argument")
        } else {
            return Ok(());
        })
    }
}
