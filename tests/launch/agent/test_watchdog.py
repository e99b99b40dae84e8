"""What becomes of a host's scripts when their agent is killed."""

import signal
import subprocess

from dualplane.launch.agent.watchdog import ScriptWatchdog, end_groups


def test_a_script_is_awaited_though_its_wrapper_has_exited(tmp_path):
    script = "trap 'sleep 0.1; touch saved; exit' TERM; echo; while :; do sleep 0.01; done"
    command = ["sh", "-c", 'sh -c "$0"; exit', script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as wrapper:
        wrapper.stdout.readline()
        end_groups([wrapper.pid], signal.SIGTERM, grace=20)
        assert (tmp_path / "saved").exists()


def test_scripts_are_ended_and_then_killed_once_the_agent_is_gone(tmp_path):
    (folder := tmp_path / "agent").mkdir()
    commands = ["echo; exec sleep 20", "trap '' TERM; echo; exec sleep 20", "echo; exec sleep 20"]
    scripts = [subprocess.Popen(["sh", "-c", one], stdout=subprocess.PIPE, start_new_session=True) for one in commands]
    polite, deaf, replaced = scripts
    for script in scripts:
        with script.stdout:
            script.stdout.readline()
    watchdog = ScriptWatchdog(folder, grace=0.05)
    watchdog.watch([replaced.pid])
    watchdog.watch([polite.pid, deaf.pid])
    watchdog._process.communicate(timeout=20)  # Its pipe closes, as at the agent's death.
    replaced.send_signal(signal.SIGHUP)
    assert [script.wait(20) for script in scripts] == [-signal.SIGTERM, -signal.SIGKILL, -signal.SIGHUP]
    assert not folder.exists()
