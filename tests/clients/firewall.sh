# The policies of a host with Docker and ufw: nothing is forwarded, and nothing new comes in.
nft -f - <<END
table inet wall {
    chain forward { type filter hook forward priority 0; policy drop; }
    chain input {
        type filter hook input priority 0; policy drop;
        ct state established,related accept
        iif lo accept
    }
}
END
