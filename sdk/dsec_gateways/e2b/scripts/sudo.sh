#!/bin/sh
# Stands in for sudo where its package could not be installed. It has sudo's common options.
user=root environment=--reset-env shell=
while :; do
    case $1 in
    -u | --user) user=$2; shift ;;
    -E | --preserve-env) environment= ;;
    -i | --login) shell='cd; exec bash -l' ;;
    -s | --shell) shell='exec bash' ;;
    -H | -n | -S | -k | --non-interactive) ;;
    -v) exit ;;
    --) shift; break ;;
    -*) echo "sudo: this stand-in has no option $1; install the package sudo" >&2; exit 1 ;;
    *) break ;;
    esac
    shift
done
if [ -n "$shell" ]; then
    set -- sh -c "$shell${1+ -c '\"\$@\"' bash} \"\$@\"" sh "$@"
fi
exec /usr/libexec/dsec-setpriv --reuid="$user" --regid="$(id -g "$user")" --init-groups \
    $environment env SUDO_USER="$(id -un)" "$@"
