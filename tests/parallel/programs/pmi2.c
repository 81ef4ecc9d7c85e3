/* Sums rank + 1 over all ranks through PMI-2 alone, and uses each other part of that API once.
 * With an argument, the last rank aborts instead. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) \
    if ((call) != PMI2_SUCCESS) { \
        fprintf(stderr, "failed: %s\n", #call); \
        return 1; \
    }

int main(int argc, char **argv) {
    int spawned, size, rank, application, length, found, sum = 0;
    char job[256], key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN], mapping[64], shared[64], port[64];
    MUST(PMI2_Init(&spawned, &size, &rank, &application));
    if (argc > 1 && rank == size - 1)
        PMI2_Abort(1, argv[1]);
    MUST(PMI2_Job_GetId(job, sizeof job));
    MUST(PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found));
    if (rank == size - 1) {
        MUST(PMI2_Info_PutNodeAttr("shared", "a b=c"));
        MUST(PMI2_Nameserv_publish("service", NULL, "port7"));
    }
    MUST(PMI2_Info_GetNodeAttr("shared", shared, sizeof shared, &found, 1));
    snprintf(key, sizeof key, "term-%d", rank);
    snprintf(value, sizeof value, "%d", rank + 1);
    MUST(PMI2_KVS_Put(key, value));
    MUST(PMI2_KVS_Fence());
    for (int other = 0; other < size; other++) {
        snprintf(key, sizeof key, "term-%d", other);
        MUST(PMI2_KVS_Get(job, other, key, value, sizeof value, &length));
        sum += atoi(value);
    }
    MUST(PMI2_Nameserv_lookup("service", NULL, port, sizeof port));
    printf("rank %d of %d: sum %d, %s, %s, %s\n", rank, size, sum, mapping, shared, port);
    return PMI2_Finalize();
}
