//! Pub/sub, keyspace notifications and invalidations, between connections on different threads.

use crate::support::for_each_thread_mode;

#[test]
fn every_subscriber_gets_every_message_in_order() {
    for_each_thread_mode("", |server| {
        let mut subscribers = [server.connect(), server.connect_resp3(), server.connect(), server.connect_resp3()];
        subscribers.iter_mut().for_each(|subscriber| drop(subscriber.call("SUBSCRIBE news")));
        // Some messages are large enough for the connections to share one buffer.
        let messages =
            Vec::from_iter((0..200).map(|number| format!("{number}.").repeat([1, 10_000][number % 20 / 19])));
        let replies = server
            .connect()
            .call_pipeline(&Vec::from_iter(messages.iter().map(|message| format!("PUBLISH news {message}"))));
        assert!(replies.as_items().iter().all(|reply| *reply == ":4"));
        for subscriber in &mut subscribers {
            messages.iter().for_each(|message| assert_eq!(subscriber.read().as_items()[2].to_text(), *message));
        }
    });
}

#[test]
fn message_is_never_interleaved_within_a_reply() {
    for_each_thread_mode("", |server| {
        let (mut subscriber, mut publisher) = (server.connect_resp3(), server.connect());
        subscriber.call("SUBSCRIBE news");
        subscriber.send_commands(&["MGET a b"; 2000]);
        publisher.send_commands(&["PUBLISH news x"; 2000]);
        let received_values = subscriber.read_replies(4000);
        for expected in ["[null, null]", ">['message', 'news', 'x']"] {
            assert_eq!(received_values.as_items().iter().filter(|item| **item == expected).count(), 2000);
        }
    });
}

#[test]
fn disconnected_subscriber_is_unsubscribed() {
    for_each_thread_mode("", |server| {
        let (mut subscriber, mut other_client) = (server.connect(), server.connect());
        subscriber.call("SUBSCRIBE news");
        assert_eq!(other_client.get_stat("pubsub_channels"), 1);
        subscriber.reset_connection();
        other_client.wait_for_stat("pubsub_channels", 0);
        assert_eq!(other_client.call("PUBLISH news x"), ":0");
    });
}

#[test]
fn key_expiry_on_an_idle_server_sends_notification_and_invalidation() {
    for_each_thread_mode("--notify-keyspace-events Ex", |server| {
        let (mut subscriber, mut tracking_client) = (server.connect(), server.connect_resp3());
        subscriber.call("SUBSCRIBE __keyevent@0__:expired");
        tracking_client.call_ok("CLIENT TRACKING ON BCAST NOLOOP");
        tracking_client.call_ok("SET a 1 PX 20");
        assert_eq!(subscriber.read(), "['message', '__keyevent@0__:expired', 'a']");
        assert_eq!(tracking_client.read(), ">['invalidate', ['a']]");
    });
}

#[test]
fn invalidation_of_a_lazily_expired_key_follows_the_whole_reply() {
    for_each_thread_mode("--enable-debug-command yes", |server| {
        let mut client = server.connect_resp3();
        client.call_ok("DEBUG SET-ACTIVE-EXPIRE 0");
        client.call_ok("CLIENT TRACKING ON");
        client.call_pipeline(&["MULTI", "MSET a 1 c 3", "SET b 2 PX 5", "GET b", "EXEC", "DEBUG SLEEP 0.01"]);
        assert_eq!(client.call("MGET a b c"), "['1', null, '3']");
        assert_eq!(client.read(), ">['invalidate', ['b']]");
    });
}

#[test]
fn blocked_client_gets_pushes_immediately_and_its_own_invalidations_after_its_reply() {
    for_each_thread_mode("", |server| {
        let (mut client, mut other_client) = (server.connect_resp3(), server.connect());
        client.call_pipeline(&["CLIENT TRACKING ON", "GET a", "LLEN out"]);
        client.send_commands(&["BLMOVE in out LEFT LEFT 0"]);
        other_client.wait_for_stat("blocked_clients", 1);
        other_client.call_ok("SET a 1");
        assert_eq!(client.read(), ">['invalidate', ['a']]");
        other_client.call("RPUSH in x");
        assert_eq!(client.read_replies(2), "['x', >['invalidate', ['out']]]");
    });
}
