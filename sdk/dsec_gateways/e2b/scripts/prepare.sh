# Give an image what E2B's templates take for granted. $1 is the text of sudo.sh.
missing=
for program in bash curl git sudo; do
    command -v $program >/dev/null || missing="$missing $program"
done
if [ -n "$missing" ] && command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    timeout 20 apt-get -qq -o Acquire::Retries=0 update --error-on=any &&
        apt-get -qq install --no-install-recommends ca-certificates $missing && missing=
elif [ -n "$missing" ] && command -v apk >/dev/null; then
    timeout 120 apk add --quiet ca-certificates $missing && missing=
fi
if [ -n "$missing" ]; then echo "note: no package could be installed for:$missing"; fi

mkdir -p /etc/sudoers.d /home/user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
if ! command -v sudo >/dev/null && setpriv --version 2>/dev/null | grep -q util-linux; then
    install -D -m 4750 -g "$(id -g user)" "$(command -v setpriv)" /usr/libexec/dsec-setpriv
    printf %s "$1" >/usr/bin/sudo
    chmod 755 /usr/bin/sudo
fi
