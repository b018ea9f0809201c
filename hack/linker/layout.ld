/*
 * Keeps the code that the agent and the kubelet proxy run apart from the code that they never do.
 *
 * The kernel maps a program in blocks that are much larger than a function. Without this, nearly every block has some
 * function that those two need, and counts towards an edge node's memory. The patterns match mangled names, so a generic
 * function moves with the types that it is instantiated for. The first one that matches applies, and a wrong one costs
 * only memory. `hack/bench cache` shows the result.
 */
SECTIONS {
  /* Every command line is parsed with the flags of all commands. */
  .text.startup : { *(.text.*clap_builder* .text.*8holdfast3cli6daemon* .text.*8holdfast3cli3run* .text.*8holdfast3cli4main*) }
  .text.edge : { *(.text.*4edge5agent* .text.*4edge13kubelet_proxy* .text.*4edge5store*) }
  /* The compiler merges identical functions, so these may have the name of a type that the caller never uses. */
  .text.merged : {
    *(.text.*raw_vec* .text.*idle_notified_set* .text.*dying_next* .text.*hash_one*)
    *(.text.*DisplayValue* .text.*DebugValue* .text.*RF?T*Debug* .text.*4fips* .text.*3fmtRe*Display*)
    *(SORT(.text.*drop_in_place*))
  }
  .text.elsewhere : {
    *(.text.*8holdfast5admin* .text.*8holdfast3cli* .text.*8holdfast13control_plane* .text.*8holdfast7gateway*)
    *(.text.*4edge10node_setup* .text.*6tunnel6server* .text.*6tunnel6egress* .text.*6tunnel8registry*)
    *(.text.*3k8s5cache* .text.*3k8s8replicas* .text.*3k8s4node* .text.*3k8s3pod* .text.*3k8s7restart*)
    *(.text.*3pki6secret* .text.*3pki9authority* .text.*3web6server* .text.*3web6socket*)
    /* The agent runs these only for an upgrade. */
    *(.text.*11upgrade_api6policy* .text.*11pod_upgrade* .text.*11upgrade_api5state* .text.*11upgrade_api7command*)
    *(.text.*k8s_openapi* .text.*kube_core* .text.*kube_client* .text.*kube_runtime* .text.*kube_lease_manager*)
    *(.text.*reqsign* .text.*quick_xml* .text.*jsonpath_rust* .text.*4pest* .text.*json_patch* .text.*schemars*)
    *(.text.*regex_automata* .text.*regex_syntax* .text.*aho_corasick* .text.*indicatif* .text.*clap_complete*)
    /* Parts of libraries that they do use. A library's own functions have the older kind of name, with `..` in places. */
    *(.text.*3fmt5Debug* .text.*fmt..Debug* .text.*strtime* .text.*5tls12* .text.*..tls12..*)
    *(.text.*packet_route2tc* .text.*packet_route..tc..* .text.*packet_route*neighbour* .text.*packet_route*sriov*)
    *(.text.*packet_route*bond* .text.*packet_route*bridge* .text.*packet_route*vxlan* .text.*packet_route*macsec*)
    *(.text.*saphyr3ser* .text.*saphyr..ser..* .text.*saphyr*localizer* .text.*saphyr*snippet*)
    *(.text.*annotate_snippets* .text.*gimli* .text.*rustc_demangle* .text.*mldsa* .text.*p521* .text.*p224*)
  }
  /* Sorting puts each module's functions together. */
  .text.rest : { *(SORT(.text.*)) }
} INSERT AFTER .text;
