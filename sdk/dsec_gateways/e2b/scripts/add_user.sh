# Create the user $1, unless it exists. Not every image has useradd.
name=$1
if grep -qs "^$name:" /etc/passwd; then exit; fi
id=1000
while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
shell=/bin/sh
if [ -x /bin/bash ]; then shell=/bin/bash; fi
grep -qs "^$name:" /etc/group || echo "$name:x:$id:" >>/etc/group
gid=$(grep "^$name:" /etc/group | cut -d: -f3)
echo "$name:x:$id:$gid::/home/$name:$shell" >>/etc/passwd
if [ -f /etc/shadow ]; then echo "$name:*:1::::::" >>/etc/shadow; fi
mkdir -p "/home/$name"
if [ -d /etc/skel ]; then cp -Rn /etc/skel/. "/home/$name" || true; fi
chown -R "$id:$gid" "/home/$name"
