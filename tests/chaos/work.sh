# One task of a sweep. Every line and file names its input, task and attempt. sweep.rs works out the same bytes.
set -e
ledger=$1
entry="$GRIDLB_JOB_ID.$GRIDLB_TASK_ID $GRIDLB_ATTEMPT $GRIDLB_SITE"
echo "$entry start" >> "$ledger"

while read -r index salt rows pause prints_data makes_files fails_on; do
    [ "$index" != "$GRIDLB_TASK_ID" ] || break
done < in/plan
tag="$salt $GRIDLB_JOB_ID.$GRIDLB_TASK_ID $GRIDLB_ATTEMPT"

seq -f "$tag head %g" "$rows"
echo "$tag begins" >&2
if $makes_files; then
    mkdir deep
    echo "$tag" > deep/blob
    cat in/data >> deep/blob
fi

sleep "$pause"

if $prints_data; then
    cat in/data
fi
seq -f "$tag tail %g" "$rows"
echo "$tag ends" >&2
if $makes_files; then
    echo "$tag" >> deep/blob
    echo "$tag" >> in/notes
    echo "$tag" > "attempt-$GRIDLB_ATTEMPT"
    echo "$tag" > tool
    chmod 750 tool
fi

case $fails_on in
    *",$GRIDLB_ATTEMPT,"*) code=3 ;;
    *) code=0 ;;
esac
echo "$entry $code" >> "$ledger"
exit $code
