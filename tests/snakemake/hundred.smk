# Ten jobs, each after nine others. All note their start, and wait for the file `go`.

NOTE = "echo {output} $GRIDLB_SITE >> ledger; until [ -e go ]; do sleep 0.1; done; touch {output}"


rule all:
    input:
        expand("joined/{batch}", batch=range(10)),


rule part:
    output:
        "parts/{batch}-{part}",
    shell:
        NOTE


rule join:
    input:
        expand("parts/{{batch}}-{part}", part=range(9)),
    output:
        "joined/{batch}",
    shell:
        NOTE
