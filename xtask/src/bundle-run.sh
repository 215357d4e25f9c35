#!/usr/bin/env bash
# Runs this bundle's GPU tests, each in a process of its own.
#
# usage: run [TEXT]    only the tests whose "program test" name contains TEXT
# NCCL_HOME picks the library. TEST_TIMEOUT is the limit for each test, 300 seconds by default.
set -u
shopt -s nullglob
here=$(cd "$(dirname "$0")" && pwd)
export NCCL_BENCH=$here/bin/nccl-bench NCCL_EXAMPLES=$here/examples
log=$(mktemp)
trap 'rm -f "$log"' EXIT
# `timeout` gives a test its own process group, which Ctrl-C does not reach.
trap 'kill $(jobs -p) 2>/dev/null; wait; exit 130' INT TERM
passed=0 failed=0

for program in "$here"/tests/*; do
    if ! list=$(timeout 60 "$program" --ignored --list --format terse); then
        echo "FAILED ${program##*/} cannot list its tests"
        failed=$((failed + 1))
        continue
    fi
    for test in $(sed -n 's/: test$//p' <<<"$list"); do
        name="${program##*/} $test"
        [[ $name == *"${1-}"* ]] || continue
        SECONDS=0
        timeout --kill-after=10 "${TEST_TIMEOUT:-300}" \
            "$program" --ignored --exact --nocapture "$test" >"$log" 2>&1 &
        wait $!
        case $? in
        0)
            echo "ok $name ($SECONDS s)"
            passed=$((passed + 1))
            continue
            ;;
        124) echo "TIMED OUT $name" ;;
        *) echo "FAILED $name" ;;
        esac
        sed 's/^/    /' "$log"
        failed=$((failed + 1))
    done
done

echo "$passed passed, $failed failed"
((passed > 0 && failed == 0))
