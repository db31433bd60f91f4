# Starts a recipe's services unless they are running, and returns once each is ready.
# The arguments are a folder to work in, the seconds that one service may take, and the commands.
folder=$1 patience=$2 services=
shift 2

# Each line of `ready` has the processes that stand for one service. `kill` succeeds if any is alive.
all_running() {
  [ -e "$folder/ready" ] || return 1
  while read -r pids; do kill -0 $pids 2>/dev/null || return 1; done < "$folder/ready"
}

stop_all() {
  [ -e "$folder/started" ] || return 0
  pids=$(< "$folder/started")
  kill -9 $pids 2>/dev/null
  for _ in {1..100}; do kill -0 $pids 2>/dev/null && sleep 0.02 || break; done
  rm -f "$folder/started"
}

from_earlier_service() {
  local pid=$1 facts fields
  while [ "$services" ] && ((pid > 1)) && { read -r facts < "/proc/$pid/stat"; } 2>/dev/null; do
    fields=(${facts##*) })
    pid=${fields[1]}
    [[ " $services" == *" $pid "* ]] && return
  done
  return 1
}

# Sets `own` to the processes that are new since `earlier`, and `busy` if one of them is still at work.
# What an earlier service starts is not among them, such as the process that serves a step's connection.
# `attached` are those that have not left the command's process group, as a daemon does.
survey() {
  own=() attached=' ' busy=
  for process in /proc/[0-9]*; do
    [[ $earlier == *" $process "* ]] || from_earlier_service "${process##*/}" && continue
    for thread in "$process"/task/*; do
      { read -r facts < "$thread/stat"; } 2>/dev/null || { busy=1; continue; }
      fields=(${facts##*) })
      [[ ${fields[0]} == [RD] || $facts == *'(sleep)'* ]] && busy=1
      [[ ${thread##*/} == "${process##*/}" && ${fields[0]} != Z ]] || continue
      own+=("${process##*/}")
      [ "${fields[2]}" = "$job" ] && attached+="${process##*/} "
    done
  done
}

# Prints those of `own` that hold a listening TCP, UDP or Unix socket.
listeners() {
  for pid in "${own[@]}"; do
    find "/proc/$pid/fd" -lname 'socket:*' -printf "held %l $pid\n"
  done | cat /proc/net/{tcp,tcp6,udp,udp6,unix} - | awk '
    $4 == "0A" || $4 == "07" { listening["socket:[" $10 "]"] }
    $4 == "00010000" { listening["socket:[" $7 "]"] }
    $1 == "held" && $2 in listening { print $3 }'
} 2>/dev/null

fail() {
  printf 'The service `%s` %s. Its output:\n' "$command" "$1"
  tail -c 1000 "$folder/log"
  printf '\nCheck `services` in the recipe, and that `toolchain` or `dependencies` names its program.\n'
  survey
  echo "${own[*]}" >> "$folder/started"
  stop_all
  exit 1
}

start() {
  processes=(/proc/[0-9]*)
  earlier=" ${processes[*]} " began=$SECONDS last_busy=$SECONDS listens_since= quiet=0 lingered=
  set -m
  (cd "$folder/files" && exec bash -e -c "$command") < /dev/null >> "$folder/log" 2>&1 &
  job=$! status=
  set +m
  while sleep 0.02; do
    if [ -z "$status" ] && ! kill -0 "$job" 2>/dev/null; then
      wait "$job"
      status=$?
      [ "$status" = 0 ] || fail "ended with exit status $status"
    fi
    survey
    if [[ $status && ${#own[@]} = 0 ]]; then
      [ "$lingered" ] && fail "went into the background and ended there"
      return # It was a step, such as making a database.
    fi
    [ "$status" ] && lingered=1
    if [ "$busy" ]; then quiet=0 last_busy=$SECONDS; else quiet=$((quiet + 1)); fi
    serving=
    for pid in $(listeners); do
      # A command that is still running after it has started a daemon has more to do.
      [[ $status || $attached == *" $pid "* ]] && serving+="$pid "
    done
    if [ "$serving" ]; then
      # A server may open its port before it has finished starting, so wait until it falls idle.
      ((quiet >= 2 || SECONDS - ${listens_since:=$SECONDS} > 10)) && break
    elif [ "$status" ] && ((SECONDS - last_busy > 3)); then
      serving=${own[*]} # A worker in the background need not listen.
      break
    fi
    ((SECONDS - began < patience)) || fail "did not listen on any port or socket within $patience seconds"
  done
  services+="${own[*]} "
  echo "${own[*]}" >> "$folder/started"
  echo "$serving" >> "$folder/starting"
}

all_running && exit
# A later command may have prepared an earlier one's server, so all start again from an empty folder.
stop_all
rm -rf "$folder"
mkdir -p "$folder/files" && : > "$folder/starting" || exit
for command; do start; done
mv "$folder/starting" "$folder/ready"
