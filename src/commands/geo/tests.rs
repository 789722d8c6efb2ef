use super::area::{SearchArea, Shape};
use super::geohash::Point;
use super::polygon::Polygon;
use crate::commands::testing::Harness;

fn create_server_with_cities() -> Harness {
    let mut server = Harness::new();
    server
        .assert_replies(&[("GEOADD map -3.7038 40.4168 madrid -9.1393 38.7223 lisbon 2.1734 41.3851 barcelona", ":3")]);
    server
}

#[test]
fn scores_positions_and_distances_match_redis_exactly() {
    create_server_with_cities().assert_replies(&[
        ("ZSCORE map madrid", "1969393810321282"),
        ("GEOPOS map lisbon x", "[[-9.139302670955658, 38.72230020357075], nil]"),
        ("GEOHASH map barcelona x", "[sp3e3mytev0, nil]"),
        ("GEODIST map madrid lisbon", "502589.1047"),
        ("GEODIST map madrid barcelona MI", "314.1576"),
        ("GEODIST map madrid madrid", "0.0000"),
        ("ZADD map -5 negative inf infinite", ":2"),
        ("GEOHASH map negative infinite", "[bp05b5048p0, 00bh0hbj200]"),
    ]);
}

#[test]
fn search_supports_order_count_and_store() {
    create_server_with_cities().assert_replies(&[
        ("GEOSEARCH map FROMMEMBER madrid BYRADIUS 504 km DESC WITHDIST", "[[lisbon, 502.5891], [madrid, 0.0000]]"),
        ("GEOSEARCH map FROMLONLAT 1 41 BYBOX 900 300 km COUNT 1", "[barcelona]"),
        ("GEORADIUS map 0 0 inf m ASC", "[lisbon, madrid, barcelona]"),
        ("GEOSEARCHSTORE out map FROMMEMBER lisbon BYRADIUS 600 km STOREDIST", ":2"),
        ("ZSCORE out madrid", "502.5891046869333"),
        ("GEORADIUS map 0 0 1 m STORE out", ":0"),
        ("ZCARD out", ":0"),
        ("GEORADIUSBYMEMBER map x 1 m", "-ERR could not decode requested zset member"),
    ]);
}

#[test]
fn geoadd_honors_nx_xx_and_rejects_invalid_coordinates_atomically() {
    create_server_with_cities().assert_replies(&[
        ("GEOADD map NX CH 1 1 madrid", ":0"),
        ("GEOADD map XX CH 1 1 madrid 1 1 new", ":1"),
        ("GEOADD map 1 1 new 1 86 pole", "-ERR invalid longitude,latitude pair 1.000000,86.000000"),
        ("GEOADD other XX 1 1 a", ":0"),
        ("ZCARD map", ":3"),
        ("ZCARD other", ":0"),
    ]);
}

#[test]
fn covering_cells_and_bounding_rectangle_include_every_point_in_area() {
    let (mut rng, mut inside_count) = (fastrand::Rng::with_seed(1), 0);
    let mut generate_offset = |limit: f64| (rng.f64() * 2.0 - 1.0) * limit;
    for round in 0..20_000 {
        let (center, meters) = (
            Point { longitude: generate_offset(180.0), latitude: generate_offset(70.0) },
            10f64.powf(3.5 + generate_offset(2.0)),
        );
        let shapes = [Shape::Circle { radius: meters }, Shape::Box { width: meters * 2.0, height: meters }];
        let area = SearchArea { center, shape: shapes[round % 2] };
        let longitude = (center.longitude + generate_offset(meters / 80_000.0) + 540.0) % 360.0 - 180.0;
        let score = Point { longitude, latitude: center.latitude + generate_offset(meters / 100_000.0) }.to_score();
        if area.build_distance_filter()(Point::from_score(score)).is_some() {
            inside_count += 1;
            assert!(area.get_bounding_rectangle().intersects(score..=score), "{area:?}");
            assert_eq!(
                area.get_covering_cells().iter().filter(|cell| cell.get_bit_range().contains(&(score as u64))).count(),
                1,
                "{area:?}"
            );
        }
    }
    assert!(inside_count > 5000);
}

#[test]
fn search_in_large_set_finds_every_point_in_covering_cells_and_area() {
    let (mut rng, mut match_count) = (fastrand::Rng::with_seed(2), 0);
    for (longitude, latitude) in [(0.0, 0.0), (180.0, 10.0), (-180.0, -85.05), (20.0, 85.05), (-73.9, 40.7)] {
        for spread_degrees in [0.001, 0.1, 30.0] {
            let mut generate_point = || {
                let [east, north] = [(); 2].map(|()| (rng.f64() * 2.0 - 1.0) * spread_degrees);
                Point {
                    longitude: f64::clamp(longitude + east, -180.0, 180.0),
                    latitude: f64::clamp(latitude + north, -85.051_128_78, 85.051_128_78),
                }
            };
            let scores = Vec::from_iter((0..300).map(|_| generate_point().to_score()));
            let mut server = Harness::new();
            for (index, score) in scores.iter().enumerate() {
                server.assert_replies(&[(&format!("ZADD map {score} {index}"), ":1")]);
            }
            for size_factor in [0.1, 0.5, 2.0, 20.0] {
                let (center, meters) = (generate_point(), size_factor * spread_degrees * 50_000.0);
                for (shape, shape_args) in [
                    (Shape::Circle { radius: meters }, format!("BYRADIUS {meters}")),
                    (Shape::Box { width: meters * 2.0, height: meters }, format!("BYBOX {} {meters}", meters * 2.0)),
                ] {
                    let area = SearchArea { center, shape };
                    let (cells, get_distance_if_inside) = (area.get_covering_cells(), area.build_distance_filter());
                    let mut expected_matches: Vec<_> = scores
                        .iter()
                        .filter(|&&score| cells.iter().any(|cell| cell.get_bit_range().contains(&(score as u64))))
                        .filter_map(|&score| get_distance_if_inside(Point::from_score(score)))
                        .collect();
                    expected_matches.sort_by(f64::total_cmp);
                    let expected_count = expected_matches.len();
                    let Point { longitude, latitude } = center;
                    let command = format!("GEOSEARCHSTORE out map FROMLONLAT {longitude} {latitude} {shape_args} m");
                    server.assert_replies(&[(&command, &format!(":{expected_count}"))]);
                    if let Some(fifth_distance) = expected_matches.get(4) {
                        server.assert_replies(&[
                            (&format!("{command} COUNT 5 STOREDIST"), ":5"),
                            (&format!("ZCOUNT out 0 {fifth_distance}"), ":5"),
                        ]);
                    }
                    match_count += expected_count;
                }
            }
        }
    }
    assert!(match_count > 5000);
}

#[test]
fn polygon_search_measures_from_the_centroid_and_propagates_its_result() {
    const TRIANGLE: &str = "BYPOLYGON 3 -12 37 0 37 -3 43";
    let mut server = create_server_with_cities();
    let mut replica = Harness::new();
    server.assert_replies(&[
        (&format!("GEOSEARCH map {TRIANGLE} ASC WITHDIST"), "[[madrid, 185364.1661], [lisbon, 356140.6037]]"),
        (&format!("GEOSEARCH map {TRIANGLE} FROMMEMBER madrid"), "-ERR syntax error"),
        (&format!("GEOSEARCH map BYRADIUS 1 m {TRIANGLE}"), "-ERR syntax error"),
        ("GEOSEARCH map BYPOLYGON 2147483647 0 0 1 1 2 2", "-ERR GEOSEARCH BYPOLYGON must have at least 3 vertices"),
        ("GEOSEARCH map BYPOLYGON x 0 0 1 1 2 2", "-ERR invalid number of vertices"),
    ]);
    server.take_propagated();
    server.assert_replies(&[(&format!("GEOSEARCHSTORE out map {TRIANGLE}"), ":2")]);
    replica.replicate_from(&mut server);
    replica.assert_replies(&[("ZRANGE out 0 -1", "[lisbon, madrid]")]);
}

#[test]
fn polygon_search_finds_the_same_members_as_a_full_scan() {
    let (mut rng, mut match_count) = (fastrand::Rng::with_seed(1), 0);
    for (center_longitude, center_latitude, spread) in [(0.0, 0.0, 200.0), (179.0, 84.0, 3.0), (-20.0, -60.0, 0.01)] {
        let mut generate_point = || Point {
            longitude: (center_longitude + (rng.f64() * 2.0 - 1.0) * spread).clamp(-180.0, 180.0),
            latitude: (center_latitude + (rng.f64() * 2.0 - 1.0) * spread).clamp(-85.0, 85.0),
        };
        let scores = Vec::from_iter((0..300).map(|_| generate_point().to_score()));
        let members = String::from_iter(scores.iter().enumerate().map(|(index, score)| format!(" {score} {index}")));
        let mut server = Harness::new();
        server.run_command(&format!("ZADD map{members}"));
        for vertex_count in (3..9).cycle().take(60) {
            let vertices = Vec::from_iter((0..vertex_count).map(|_| generate_point()));
            let coordinates = String::from_iter(vertices.iter().map(|it| format!(" {} {}", it.longitude, it.latitude)));
            let polygon = Polygon::new(vertices);
            let count = scores.iter().filter(|&&score| polygon.contains_point(Point::from_score(score))).count();
            let command = format!("GEOSEARCHSTORE out map BYPOLYGON {vertex_count}{coordinates}");
            server.assert_replies(&[(&command, &format!(":{count}"))]);
            match_count += count;
        }
    }
    assert!(match_count > 5000);
}
