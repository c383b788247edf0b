//! The settings that a spare must share with its first, for consumers to get the same from both.

use crate::config::SourceConfig;
use crate::source::state::TargetConfigs;
use crate::upstream::FirstState;
use crate::wal::Timeline;

/// Returns each key with its value, in one spelling.
pub fn shared_settings(config: &SourceConfig, targets: &TargetConfigs) -> Vec<(String, String)> {
    let (decoding, redaction) = (&config.decoding, &config.redaction);
    let sorted = |mut items: Vec<String>| {
        items.sort();
        format!("{items:?}")
    };
    let patterns = |all: &[_]| sorted(all.iter().map(ToString::to_string).collect());
    let withheld = config.entries(targets).into_iter();
    let settings = [
        ("slot", config.slot.to_string()),
        ("wait_for_standby", config.wait_for_standby.to_string()),
        ("old_rows", format!("{:?}", decoding.old_rows)),
        ("toast", format!("{:?}", decoding.toast)),
        ("large_objects", decoding.large_objects.to_string()),
        ("hex_types", patterns(&redaction.hex_types)),
        (
            "targets",
            sorted(targets.iter().map(|it| it.name.clone()).collect()),
        ),
        (
            "exclude, tables, columns or where",
            sorted(withheld.map(|it| format!("{it:?}")).collect()),
        ),
    ];
    settings.map(|(key, value)| (key.into(), value)).into()
}

/// Returns an alert if any setting is not as the first has it.
pub fn differences_from_first(
    config: &SourceConfig,
    targets: &TargetConfigs,
    first: &FirstState,
) -> Vec<String> {
    let own = shared_settings(config, targets);
    let differing = own.iter().filter(|it| !first.settings.contains(it));
    // Two machines may spell a host differently, but after a failover that is the lesser risk.
    let has_moved = first.timeline > Timeline(1) && !first.server.is_empty();
    let primary =
        (has_moved && !config.primary.hosts().contains(&first.server)).then_some("primary");
    let keys = Vec::from_iter(differing.map(|(key, _)| key.as_str()).chain(primary)).join("; ");
    let message = format!(
        "this spare's settings are not its first's ({keys}), so consumers would get something else after a takeover; make them the same, and reload"
    );
    Vec::from_iter((!keys.is_empty()).then_some(message))
}
