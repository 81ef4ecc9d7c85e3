/* Prints the sum of rank + 1 over all ranks. With "abort" or "desert", the last rank does that
 * instead, and leaves the others in the all-reduce. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1) {
        if (strcmp(argv[1], "abort") == 0)
            MPI_Abort(MPI_COMM_WORLD, 42);
        _Exit(0);
    }
    int term = rank + 1;
    MPI_Allreduce(&term, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    const char *gpus = getenv("CUDA_VISIBLE_DEVICES");
    printf("rank %d of %d: sum %d, GPU %s\n", rank, size, sum, gpus ? gpus : "none");
    return MPI_Finalize();
}
