use std::process::Command;

use crate::copies::on;
use crate::fixture::ring;
use crate::run;

#[test]
#[ignore = "downloads NVIDIA's wheels"]
fn a_ring_is_told_whether_its_library_routes_by_subnet() {
    for (version, alarms) in [
        ("2.28.9", &["arm-hang", "no-subnet-routing"][..]),
        ("2.30.7", &[]),
    ] {
        let fetched = run(Command::new(env!("CARGO")).args(["xtask", "nccl", version]));
        assert_eq!(fetched.status, 0, "{}", fetched.stderr);
        let ran = on(
            &ring(3),
            &["doctor", "--json", "--nccl-lib", fetched.stdout.trim_end()],
        );
        assert_eq!(ran.alarms(), alarms, "{version}");
    }
}
