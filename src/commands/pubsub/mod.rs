//! The pub/sub commands. The engine stores the subscriptions.

#[cfg(test)]
mod tests;

use super::family::CommandFamily;
use crate::engine::{Args, ChannelArgs, ClientFlags, Command, Context, Error, KeySpec, Result, SubscriptionType};
use crate::protocol::{Reply, glob};

pub const FAMILIES: &[CommandFamily] = &[CommandFamily::new("pubsub", COMMANDS)];

const SUBSCRIBE_FLAGS: &str = "denyoom pubsub noscript loading stale while_subscribed";
const UNSUBSCRIBE_FLAGS: &str = "pubsub noscript loading stale while_subscribed";
const PUBLISH_FLAGS: &str = "pubsub loading stale fast may_replicate";
const INTROSPECTION_FLAGS: &str = "pubsub loading stale";
const SHARD_CHANNEL_SPECS: &[KeySpec] = &[KeySpec::range(1, -1, 1, "not_key")];

const COMMANDS: &[Command] = &[
    Command::new("subscribe", -2, |cx, args, reply| {
        execute_subscribe(cx, args, reply, SubscriptionType::Channel, "subscribe")
    })
    .channels(ChannelArgs::All)
    .flags(SUBSCRIBE_FLAGS)
    .doc("channel [channel ...]", "Subscribes to channels."),
    Command::new("psubscribe", -2, |cx, args, reply| {
        execute_subscribe(cx, args, reply, SubscriptionType::Pattern, "psubscribe")
    })
    .channels(ChannelArgs::Patterns)
    .flags(SUBSCRIBE_FLAGS)
    .doc("pattern [pattern ...]", "Subscribes to the channels that match patterns."),
    Command::new("ssubscribe", -2, |cx, args, reply| {
        execute_subscribe(cx, args, reply, SubscriptionType::Shard, "ssubscribe")
    })
    .channels(ChannelArgs::All)
    .flags(SUBSCRIBE_FLAGS)
    .keys(SHARD_CHANNEL_SPECS)
    .doc("shardchannel [shardchannel ...]", "Subscribes to shard channels."),
    Command::new("unsubscribe", -1, |cx, args, reply| {
        execute_unsubscribe(cx, args, reply, SubscriptionType::Channel, "unsubscribe")
    })
    .flags(UNSUBSCRIBE_FLAGS)
    .doc("[channel [channel ...]]", "Unsubscribes from the given channels, or from all channels."),
    Command::new("punsubscribe", -1, |cx, args, reply| {
        execute_unsubscribe(cx, args, reply, SubscriptionType::Pattern, "punsubscribe")
    })
    .flags(UNSUBSCRIBE_FLAGS)
    .doc("[pattern [pattern ...]]", "Unsubscribes from the given patterns, or from all patterns."),
    Command::new("sunsubscribe", -1, |cx, args, reply| {
        execute_unsubscribe(cx, args, reply, SubscriptionType::Shard, "sunsubscribe")
    })
    .flags(UNSUBSCRIBE_FLAGS)
    .keys(SHARD_CHANNEL_SPECS)
    .doc(
        "[shardchannel [shardchannel ...]]",
        "Unsubscribes from the given shard channels, or from all shard channels.",
    ),
    Command::new("publish", 3, execute_publish)
        .channels(ChannelArgs::First)
        .flags(PUBLISH_FLAGS)
        .doc("channel message", "Publishes a message to a channel."),
    Command::new("spublish", 3, execute_spublish)
        .channels(ChannelArgs::First)
        .flags(PUBLISH_FLAGS)
        .keys(&[KeySpec::at_index(1, "not_key")])
        .doc("shardchannel message", "Publishes a message to a shard channel."),
    Command::container("pubsub", "Inspects the Pub/Sub state."),
    Command::new("pubsub|channels", -2, |cx, args, reply| {
        execute_pubsub_channels(cx, args, reply, SubscriptionType::Channel)
    })
    .flags(INTROSPECTION_FLAGS)
    .doc("[pattern]", "Lists the channels that have subscribers."),
    Command::new("pubsub|shardchannels", -2, |cx, args, reply| {
        execute_pubsub_channels(cx, args, reply, SubscriptionType::Shard)
    })
    .flags(INTROSPECTION_FLAGS)
    .doc("[pattern]", "Lists the shard channels that have subscribers."),
    Command::new("pubsub|numsub", -2, |cx, args, reply| {
        execute_pubsub_numsub(cx, args, reply, SubscriptionType::Channel)
    })
    .flags(INTROSPECTION_FLAGS)
    .doc("[channel [channel ...]]", "Counts the subscribers of each channel."),
    Command::new("pubsub|shardnumsub", -2, |cx, args, reply| {
        execute_pubsub_numsub(cx, args, reply, SubscriptionType::Shard)
    })
    .flags(INTROSPECTION_FLAGS)
    .doc("[shardchannel [shardchannel ...]]", "Counts the subscribers of each shard channel."),
    Command::new("pubsub|numpat", 2, execute_pubsub_numpat)
        .flags(INTROSPECTION_FLAGS)
        .doc("", "Counts the patterns that have subscribers."),
    Command::help("pubsub|help"),
];

fn execute_subscribe(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    subscription_type: SubscriptionType,
    message_type: &str,
) -> Result {
    // Redis reports a command inside EXEC, a script or a module call as coming from a DENY BLOCKING client.
    if subscription_type == SubscriptionType::Shard && cx.is_nested() {
        return Err(Error::new("ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client"));
    }
    for name in args.iter_from(1) {
        cx.engine.add_subscription(cx.client_id, subscription_type, name);
        write_confirmation(cx, reply, subscription_type, message_type, Some(name));
    }
    Ok(())
}

fn execute_unsubscribe(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    subscription_type: SubscriptionType,
    message_type: &str,
) -> Result {
    let all_subscriptions = if args.len() == 1 {
        cx.engine.pubsub.get_client_subscriptions(cx.client_id, subscription_type)
    } else {
        Vec::new()
    };
    if args.len() == 1 && all_subscriptions.is_empty() {
        write_confirmation(cx, reply, subscription_type, message_type, None);
    }
    for name in args.iter_from(1).chain(all_subscriptions.iter().map(|name| &**name)) {
        cx.engine.remove_subscription(cx.client_id, subscription_type, name);
        write_confirmation(cx, reply, subscription_type, message_type, Some(name));
    }
    Ok(())
}

/// Writes a subscribe or unsubscribe confirmation instead of a reply. It is a push message, so CLIENT REPLY does not
/// suppress it.
fn write_confirmation(
    cx: &mut Context,
    reply: &mut Reply,
    subscription_type: SubscriptionType,
    message_type: &str,
    name: Option<&[u8]>,
) {
    let count_subscriptions = |subscription_type| cx.engine.pubsub.count_subscriptions(cx.client_id, subscription_type);
    let subscription_count = if subscription_type == SubscriptionType::Shard {
        count_subscriptions(subscription_type)
    } else {
        count_subscriptions(SubscriptionType::Channel) + count_subscriptions(SubscriptionType::Pattern)
    };
    let is_reply_suppressed = cx.client().flags.intersects(ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP);
    let output = if is_reply_suppressed { cx.engine.clients.get_push_buffer(cx.client_id) } else { reply };
    output.write_push_len(3);
    output.write_bulk(message_type);
    output.write_optional_bulk(name);
    output.write_count(subscription_count);
}

/// Sends a message to the other nodes of a cluster, or else to the replicas.
#[inline]
fn propagate_message(cx: &mut Context, args: &Args, is_sharded: bool) {
    if cx.config().cluster_enabled {
        cx.host.publish_to_cluster(is_sharded, &args[1], args.get_bytes_ref(2).to_bytes());
    } else {
        cx.propagate_to_replicas(args);
    }
}

fn execute_publish(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    propagate_message(cx, args, false);
    reply.write_count(cx.engine.pubsub.publish_message(&mut cx.engine.clients, &args[1], args.get_bytes_ref(2)));
    Ok(())
}

fn execute_spublish(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    propagate_message(cx, args, true);
    let receiver_count =
        cx.engine.pubsub.publish_shard_message(&mut cx.engine.clients, &args[1], args.get_bytes_ref(2));
    cx.engine.record_shard_message(&args[1], &args[2], receiver_count);
    reply.write_count(receiver_count);
    Ok(())
}

fn execute_pubsub_channels(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    subscription_type: SubscriptionType,
) -> Result {
    if args.len() > 3 {
        return Err(Error::subcommand_syntax(args));
    }
    let matches_pattern = |name: &&[u8]| args.get(2).is_none_or(|pattern| glob::matches(pattern, name));
    reply.write_bulk_array(cx.engine.pubsub.iter_names(subscription_type).filter(matches_pattern).collect::<Vec<_>>());
    Ok(())
}

fn execute_pubsub_numsub(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    subscription_type: SubscriptionType,
) -> Result {
    reply.write_array_len((args.len() - 2) * 2);
    for name in args.iter_from(2) {
        reply.write_bulk(name);
        reply.write_count(cx.engine.pubsub.count_subscribers(subscription_type, name));
    }
    Ok(())
}

fn execute_pubsub_numpat(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_count(cx.engine.pubsub.iter_names(SubscriptionType::Pattern).len());
    Ok(())
}
