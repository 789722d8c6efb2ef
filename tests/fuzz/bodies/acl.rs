//! Fuzzes ACL files and rules: saved users must reload as the same users, with the same permissions.

use crate::commands::get_command_table;
use crate::config::Config;
use crate::engine::{OwnedArgs, Users};

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

fn build_seeds() -> Vec<Vec<u8>> {
    let files = [
        "user default on nopass allkeys allchannels allcommands\r\n# note\r\n",
        "user a off >p >q <p %R~a* %W~[bc]? %RW~\\* &c* +@read -get +select|0 +config|get -client|kill\n",
        "user a (+set ~a ) ( -@all &b) clearselectors (~* &* +@all) skip-sanitize-payload\nuser b reset resetpass",
        &format!("user a #{0} !{0} resetkeys resetchannels nocommands sanitize-payload -@dangerous", "0a".repeat(32)),
    ];
    files.map(Vec::from).into()
}

fn run_input(input: &[u8]) {
    let config = Config::default();
    let Ok(users) = Users::from_config_or_file(get_command_table(), &config, Some(input)) else { return };
    let saved_text = Vec::from_iter(users.format_acl_file_lines()).join(&b'\n');
    let reloaded_users = Users::from_config_or_file(get_command_table(), &config, Some(&saved_text)).unwrap();
    assert!(users.format_acl_file_lines().eq(reloaded_users.format_acl_file_lines()));
    for line in ["get a", "set b c", "copy a b", "select 0", "config get a", "publish c d", "psubscribe c*"] {
        let command = OwnedArgs::build(|command| command.args(line.split(' ')));
        let (id, args) = (get_command_table().find_command(&command.args()).unwrap(), command.args());
        for (user, reloaded_user) in users.iter().zip(reloaded_users.iter()) {
            assert_eq!(
                user.check_command(get_command_table(), id, &args),
                reloaded_user.check_command(get_command_table(), id, &args)
            );
        }
    }
}
