//! Authenticates the calling client, checks its ACL permissions, and records the denials.

use subtle::ConstantTimeEq;

use crate::config::{BusProtection, ProtectedActionPolicy};
use crate::engine::{
    AclDenial, Args, ClientFlags, Command, CommandFlags, CommandId, Context, DenialEvent, Engine, Error, Result, User,
};

impl Context<'_> {
    /// Authenticates the client as user `name` if `password` is valid. On failure, the client's state is unchanged.
    pub fn authenticate_user(&mut self, name: &[u8], password: &[u8]) -> Result {
        let user = self.engine.admission.users().get(name).cloned();
        if !User::verify_password(user.as_deref(), password) {
            self.engine.diagnostics.stats_mut().acl_denials.auth += 1;
            self.add_acl_log_entry("auth", b"AUTH", name);
            return Err(Error::new("WRONGPASS invalid username-password pair or user is disabled."));
        }
        self.engine.pubsub.record_subscribing_user(&self.engine.clients, self.client_id);
        self.engine.tracking.send_broadcast_invalidations(&mut self.engine.clients);
        self.client().set_user(user);
        Ok(())
    }

    /// Authenticates the client as another node of the cluster.
    pub fn authenticate_node(&mut self, password: &[u8]) -> Result {
        let Some(secret) = self.engine.admission.routes().internal_secret else {
            return Err(Error::new("ERR Cannot authenticate as an internal connection on non-cluster instances"));
        };
        if !bool::from(secret.ct_eq(password)) {
            self.engine.diagnostics.stats_mut().acl_denials.auth += 1;
            return Err(Error::new("WRONGPASS invalid internal password"));
        }
        // Any host that can reach an unauthenticated cluster bus can obtain the secret.
        let (admission, config) = (&self.engine.admission, self.config());
        let is_bus_trusted = config.tls_cluster || config.cluster_bus_port_protected_mode == BusProtection::No;
        if !is_bus_trusted && (admission.requires_auth() || !admission.users().default_user().is_unrestricted()) {
            return Err(Error::new(
                "DENIED An internal connection would bypass this node's password and ACLs. Set 'tls-cluster yes', or \
                 set 'cluster-bus-port-protected-mode no' if untrusted hosts cannot reach the cluster bus port",
            ));
        }
        self.client().set_user(None);
        self.client().flags |= ClientFlags::INTERNAL;
        Ok(())
    }

    /// Rejects `command` if the client has used [`Context::authenticate_node`] and nodes do not need the command. The
    /// cluster bus reveals the secret, so it must not grant all permissions.
    #[cold]
    pub(in crate::engine) fn check_node_command(&mut self, command: &Command) -> Result {
        if self.client().user().is_some()
            || command.flags.intersects(CommandFlags::BETWEEN_NODES | CommandFlags::NO_AUTH)
        {
            return Ok(());
        }
        Err(format!("NOPERM An internal connection has no permissions to run the '{}' command", command.name).into())
    }

    /// Returns true if `permission`, the value of a setting such as `enable-debug-command`, allows this client.
    pub fn has_permission(&mut self, permission: ProtectedActionPolicy) -> bool {
        permission == ProtectedActionPolicy::Yes
            || (permission == ProtectedActionPolicy::Local && self.client().address.is_local())
    }

    /// Applies `rules` atomically to user `name`, creating the user if it does not exist.
    pub fn apply_user_rules(&mut self, name: &[u8], rules: &[&[u8]]) -> Result {
        let Engine { admission, commands, config, .. } = &mut *self.engine;
        if admission.apply_user_rules(name, rules, commands, config)? {
            self.engine.refresh_client_users(Some(self.client_id));
        }
        Ok(())
    }

    /// Applies `rules` atomically to role `name`, creating the role if it does not exist.
    pub fn apply_role_rules(&mut self, name: &[u8], rules: &[&[u8]]) -> Result {
        let Engine { admission, commands, config, .. } = &mut *self.engine;
        admission.apply_role_rules(name, rules, commands, config)?;
        self.engine.refresh_client_users(Some(self.client_id));
        Ok(())
    }

    /// Deletes the users `names` and disconnects their clients. Returns the number of deleted users.
    pub fn remove_users<'a>(&mut self, names: impl Iterator<Item = &'a [u8]> + Clone) -> Result<usize> {
        let removed_count = self.engine.admission.remove_users(names)?;
        self.engine.refresh_client_users(Some(self.client_id));
        Ok(removed_count)
    }

    /// Returns the client's user if it lacks any permission.
    #[inline]
    fn restricted_user(&self) -> Option<&User> {
        let client = &self.engine.clients[self.client_id];
        if client.flags.contains(ClientFlags::RESTRICTED) { client.user() } else { None }
    }

    /// Returns the reason that the client may not execute the command, without logging or counting it.
    #[inline]
    pub fn find_denial(&self, id: CommandId, args: &Args) -> Option<AclDenial> {
        let user = self.restricted_user()?;
        let is_queued = !self.engine.commands[id].flags.contains(CommandFlags::NEVER_QUEUED);
        let db = self.engine.clients[self.client_id].get_transaction_db().filter(|_| is_queued).unwrap_or(self.db);
        user.check_command_in_database(self.engine.commands, id, args, Some(db)).err()
    }

    /// Returns true if the current command, `args`, may read every key, including those that are not among its
    /// arguments.
    pub fn may_read_all_keys(&self, args: &Args) -> bool {
        let table = self.engine.commands.original_table();
        self.restricted_user().is_none_or(|user| {
            table.find_command(args).is_some_and(|id| user.may_read_all_keys_in_command(table, id, args, self.db))
        })
    }

    /// Returns an error if the client's user lacks permission for the command.
    #[inline]
    pub(in crate::engine) fn check_acl_permissions(&mut self, id: CommandId, args: &Args) -> Result {
        self.find_denial(id, args).map_or(Ok(()), |denial| Err(self.record_denial(denial, id, args)))
    }

    #[cold]
    fn record_denial(&mut self, denial: AclDenial, id: CommandId, args: &Args) -> Error {
        let (user, command_name) = (self.client().user.clone().unwrap_or_default(), self.engine.commands[id].name);
        let counts = &mut self.engine.diagnostics.stats_mut().acl_denials;
        let (count, object, action) = match denial {
            AclDenial::Command => (&mut counts.commands, command_name.as_bytes(), "execute the command or subcommand"),
            AclDenial::Database(index) => (
                &mut counts.databases,
                index.map_or(command_name.as_bytes(), |index| args.at(index)),
                "access the database",
            ),
            AclDenial::Key(index) => (&mut counts.keys, args.at(index), "touch the specified keys"),
            AclDenial::Channel(index) => {
                (&mut counts.channels, args.at(index), "access one of the channels used as arguments")
            }
        };
        *count += 1;
        self.add_acl_log_entry(denial.reason(), object, &user.name);
        // As in Redis, a transaction that has revoked its own client's access gets no complete reply.
        if self.client().flags.contains(ClientFlags::CLOSING) {
            self.client().flags |= ClientFlags::REPLY_OFF;
        }
        let message = denial.format_message(&user, command_name, args, false);
        Error::from(if self.is_in_script() {
            format!("ERR ACL failure in script: {message}")
        } else if self.is_top_level_exec() && !self.engine.commands[id].executes_transaction() {
            format!(
                "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC call. \
                 This command is no longer allowed for the following reason: no permission to {action}"
            )
        } else {
            format!("NOPERM {message}")
        })
    }

    fn add_acl_log_entry(&mut self, reason: &'static str, object: &[u8], user_name: &[u8]) {
        let context = match self.client().flags.contains(ClientFlags::MULTI) || self.is_top_level_exec() {
            _ if self.is_in_script() => "lua",
            true => "multi",
            false => "toplevel",
        };
        let (client_info, now, max_len) =
            (self.get_subcommand_text_reply("client", "info"), self.now(), self.config().acllog_max_len);
        self.engine.admission.acl_log_mut().record_event(
            DenialEvent::new(reason, context, object, user_name),
            client_info,
            now,
            max_len,
        );
    }
}
